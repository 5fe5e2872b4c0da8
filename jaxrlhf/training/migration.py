"""Run folders of format 1, whose runs go on with the defaults that they began with."""

import re
from typing import Any

from jaxrlhf.redaction import redact
from jaxrlhf.settings import Settings

_CHANGED_DEFAULTS = re.compile(
    r"algorithm\.lam|critic\.(clip|fit|lam)|kl\.coef|batch\.samples_per_prompt|rewards\.\d+\.append_eos"
)
_AS_WRITTEN = {"data.detect": False, "data.bad_rows": "keep"}
"""How these runs read their rows."""


def migrate_identity(identity: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A format 1 run's identity as format 2 has it, and its values of the settings whose defaults have changed."""
    if identity.get("kind") != "train":
        # Its count of examples is not kept, since a conversation may now be cut into other texts.
        rows = str(identity.get("data")).partition(",")[0]
        return {key: value for key, value in identity.items() if key != "data"} | {"data.rows": rows}, _AS_WRITTEN
    identity = {
        key: redact(value, keep_references=False) if re.fullmatch(r"rewards\.\d+\.arguments", key) else value
        for key, value in identity.items()
    }
    identity |= {"critic.fit": "gradient", "critic.lam": identity.get("algorithm.lam", 1.0)}
    identity = {f"reward model.{name}": None for name in identity.get("rewards.names", ())} | identity
    return identity, _AS_WRITTEN | {key: value for key, value in identity.items() if _CHANGED_DEFAULTS.fullmatch(key)}


def with_defaults[Config: Settings](config: Config, defaults: dict[str, Any]) -> Config:
    """`config` with these values, by dotted key, for the settings that it does not give."""
    for dotted, value in defaults.items():
        config = _with_default(config, dotted.split("."), value)
    return config


def _with_default(group: Any, keys: list[str], value: Any) -> Any:
    key, *rest = keys
    if isinstance(group, tuple):
        return tuple(
            _with_default(item, rest, value) if str(index) == key else item for index, item in enumerate(group)
        )
    if key not in type(group).model_fields:  # The config is that of another command.
        return group
    if rest:
        return group.model_copy(update={key: _with_default(getattr(group, key), rest, value)})
    asks_for_default = getattr(group, key) is None and key != "clip"  # For the clip, null has always meant none.
    return group if key in group.model_fields_set and not asks_for_default else group.model_copy(update={key: value})

"""Reading settings from YAML, a dict and the command line."""

import difflib
import re
import reprlib
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from jaxrlhf.errors import InputError
from jaxrlhf.io.hub import is_folder
from jaxrlhf.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH
from jaxrlhf.settings import Settings
from jaxrlhf.training.config import RunConfig
from jaxrlhf.training.parsing import copy_containers, parse_yaml

ConfigSource = str | Path | Mapping[str, Any]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> RunConfig:
    """`read_config` for `train`."""
    return read_config(RunConfig, source, overrides)


def read_config[Config: Settings](
    kind: type[Config], source: Config | ConfigSource, overrides: Sequence[str] = ()
) -> Config:
    """Reads a YAML file or a dict, then applies `dotted.key=value` overrides.

    Input paths in a file are relative to that file; `output_dir` and all others, to the working directory.
    """
    if isinstance(source, Settings):
        return source
    settings = read_settings(source, overrides)
    try:
        return kind.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also shows as a missing one, and is the better clue.
        raise InputError(_explain(kind, min(error.errors(), key=lambda e: e["type"] != "extra_forbidden"))) from None


def read_settings(source: ConfigSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings with their overrides and absolute paths, not yet checked."""
    if isinstance(source, Mapping):
        settings = copy_containers(source)
    else:
        settings = _read_yaml(Path(source))
        _anchor_paths(settings, Path(source).absolute().parent)
    for override in overrides:
        _apply_override(settings, override)
    _anchor_paths(settings, Path.cwd())
    return settings


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            settings = parse_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings, as `key: value` lines")
    return {key: value for key, value in settings.items() if value is not None}  # An emptied group is a default one.


def _apply_override(settings: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals:
        # Only as much is shown as looks like a key, since the rest may be a secret.
        key = re.split(r"[^\w.]", override, maxsplit=1)[0] if re.match(r"[a-z_]+($|[.: ])", override) else "..."
        raise InputError(f"the override {key!r} must be written key=value")
    *parents, last = dotted.split(".", MAX_CONFIG_DEPTH)
    node: Any = settings
    try:
        for key in parents:
            node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
        value = parse_yaml(text, f"the value of {dotted}")
        node[int(last) if isinstance(node, list) else last] = value
    except InputError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{dotted}: there is no such setting to override") from error


def _anchor_paths(group: Any, base: Path) -> None:
    """Makes input paths absolute. Anything of the wrong type is left for validation to name."""
    for key, value in group.items() if isinstance(group, dict) else enumerate(group) if isinstance(group, list) else ():
        if not isinstance(value, str | Path):
            _anchor_paths(None if str(key).endswith("arguments") else value, base)
        elif _is_path(key, value, base):
            group[key] = str(base / Path(value).expanduser())


def _is_path(key: Any, value: str | Path, base: Path) -> bool:
    text = str(value)
    if key in ("model", "tokenizer", "dataset", "baseline"):  # Otherwise it is a hub id.
        return isinstance(value, Path) or text.startswith((".", "~")) or is_folder(base / text)
    if key in ("function", "jax_function"):
        return text.rpartition(":")[0].endswith(".py")
    return key == "path" or (key == "chat_template" and text.endswith(".jinja"))


def _explain(group: Any, error: Any) -> str:
    keys = []
    for key in error["loc"]:  # It may end with the name of a union's member, which is no key.
        if isinstance(key, int) or error["type"] == "extra_forbidden" or key in getattr(group, "model_fields", ()):
            keys.append(str(key))
        if key in getattr(group, "model_fields", ()):
            group = group.model_fields[key].annotation
            group = next(iter(typing.get_args(group)), group)  # Of an optional group or a list of groups.
    dotted = ".".join(keys)
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(keys[-1].lower(), group.model_fields, 1)
        return f"unknown setting {dotted}; " + (
            f"did you mean {close[0]}?" if close else f"here are {', '.join(group.model_fields)}"
        )
    if error["type"] == "missing":
        return f"the setting {dotted} is required"
    if error["type"] == "value_error":
        return f"{dotted}: {error['ctx']['error']}".removeprefix(": ")
    expected = {"model_type": "expected a group of `key: value` settings", "tuple_type": "expected a list"}
    problem = expected.get(error["type"], error["msg"][0].lower() + error["msg"][1:])
    return f"{dotted}: {problem}{_shown(error['input'], keys)}"


def _shown(value: Any, keys: list[str]) -> str:
    """A group of settings, or anything among a reward's arguments, may hold a secret."""
    hidden = isinstance(value, dict | list | tuple) or "arguments" in keys
    return "" if hidden or (isinstance(value, int) and value.bit_length() > 64) else f" (got {reprlib.repr(value)})"

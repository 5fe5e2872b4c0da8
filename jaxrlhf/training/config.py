"""A run's settings, and reading them from YAML and the command line."""

import difflib
import io
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic import Field
from ruamel.yaml import YAML, YAMLError

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io.prompts import DataConfig
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.settings import Settings


class MeshConfig(Settings):
    """Devices that the given sizes leave over go to the first of fsdp, data and tensor that is not given."""

    data: int | None = Field(None, ge=1)
    """Shards the batch."""
    fsdp: int | None = Field(None, ge=1)
    """Shards the batch, the weights and the optimiser state."""
    tensor: int | None = Field(None, ge=1)
    """Shards heads, MLP width and vocabulary, in decoding too."""


class CheckpointConfig(Settings):
    every: int = Field(50, ge=1)
    """Steps between checkpoints. There is also one at the end."""
    keep: int = Field(2, ge=1)
    """How many of the newest to keep."""


class LoggingConfig(Settings):
    samples: int = Field(4, ge=0)
    """Responses of each step to write to `samples.jsonl`."""


class RunConfig(PPOConfig):
    model: str
    """The policy's hub id or folder."""
    output_dir: Path
    """Where the run is written, and resumed from."""
    steps: int = Field(ge=1)
    """PPO steps in all. Raise it to go on with a finished run."""
    data: DataConfig
    rewards: tuple[RewardConfig, ...] = Field(min_length=1)
    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes the order of prompts and every draw."""
    max_skipped_updates: int = Field(5, ge=1)
    """Stop after this many updates in a row that were skipped for not being finite."""
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @pydantic.field_validator("rewards")
    @classmethod
    def _something_to_learn_from(cls, rewards: tuple[RewardConfig, ...]) -> tuple[RewardConfig, ...]:
        if not any(reward.weight for reward in rewards):
            raise ValueError("every weight is 0, so there is nothing to learn from")
        return rewards

    @property
    def ppo(self) -> PPOConfig:
        """The part that the compiled step depends on."""
        return PPOConfig(**{name: getattr(self, name) for name in PPOConfig.model_fields})

    def to_yaml(self) -> str:
        yaml, stream = YAML(), io.StringIO()
        settings = self.model_dump(mode="json")
        yaml.dump(
            {key: settings.pop(key) for key in list(settings) if key not in PPOConfig.model_fields} | settings, stream
        )
        return stream.getvalue()


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> RunConfig:
    """Reads a YAML file or a dict, then applies `dotted.key=value` overrides.

    Input paths in a file are relative to that file; `output_dir` and all others, to the working directory.
    """
    if isinstance(source, Mapping):
        settings = _copy(source)
    else:
        settings = _read_yaml(Path(source))
        _anchor_paths(settings, Path(source).absolute().parent)
    for override in overrides:
        _apply_override(settings, override)
    _anchor_paths(settings, Path.cwd())
    try:
        config = RunConfig.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also shows as a missing one, and is the better clue.
        raise InputError(_explain(min(error.errors(), key=lambda e: e["type"] != "extra_forbidden"))) from error
    return config.model_copy(update={"output_dir": config.output_dir.expanduser().absolute()})


def _copy(value: Any) -> Any:
    """Copies the containers alone: a reward may be an object that cannot be copied."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else value


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return _copy(YAML(typ="safe", pure=True).load(text))
    except YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(
            f"{where}{line}: not valid YAML: {getattr(error, 'problem', None) or first_line(error)}"
        ) from error


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = _parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings, as `key: value` lines")
    return {key: value for key, value in settings.items() if value is not None}  # An emptied group is a default one.


def _apply_override(settings: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"the override {override!r} must be written key=value")
    *parents, last = dotted.split(".")
    node: Any = settings
    try:
        for key in parents:
            node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
        value = _parse_yaml(text, f"the value of {dotted}")
        node[int(last) if isinstance(node, list) else last] = value
    except InputError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{dotted}: there is no such setting to override") from error


def _anchor_paths(settings: dict[str, Any], base: Path) -> None:
    """Makes input paths absolute. Anything of the wrong type is left for validation to name."""
    rewards = settings.get("rewards")
    for group in (settings, settings.get("data"), *(rewards if isinstance(rewards, list) else ())):
        if not isinstance(group, dict):
            continue
        for key, value in group.items():
            if not isinstance(value, str | Path):
                continue
            text, path = str(value), base / Path(value).expanduser()
            is_folder = key == "model" and (path.is_dir() or isinstance(value, Path) or text.startswith((".", "~")))
            is_file = key in ("function", "jax_function") and text.rpartition(":")[0].endswith(".py")
            if key == "path" or is_folder or is_file:
                group[key] = str(path)


def _explain(error: Any) -> str:
    group: Any = RunConfig
    keys = []
    for key in error["loc"]:  # It may end with the name of a union's member, which is no key.
        if isinstance(key, int) or error["type"] == "extra_forbidden" or key in getattr(group, "model_fields", ()):
            keys.append(str(key))
        if key in getattr(group, "model_fields", ()):
            group = group.model_fields[key].annotation
        elif isinstance(key, int) and typing.get_args(group):
            group = typing.get_args(group)[0]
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
    return (
        f"{dotted}: {expected.get(error['type'], error['msg'][0].lower() + error['msg'][1:])} (got {error['input']!r})"
    )

"""`run.json`: which run a folder holds, and the inputs that a resume must reuse."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from etils import epath
from flax import traverse_util
from ruamel.yaml import YAML, YAMLError

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.claim import key_value_store
from jaxrlhf.io.hub import ADAPTER_CONFIG, CONFIG, Source, locate
from jaxrlhf.io.pretrained import Pretrained, open_pretrained
from jaxrlhf.training.migration import migrate_identity

FORMAT_VERSION = 2
FILE = "run.json"
_OUTPUTS = ("config.yaml", "metrics.jsonl", "samples.jsonl", "checkpoints", "model", "adapter", "best", "report.html")


class Record(pydantic.BaseModel):
    format: int = FORMAT_VERSION
    date: datetime.datetime = pydantic.Field(default_factory=datetime.datetime.now)
    """What chat templates take for the present."""
    commits: dict[str, str] = pydantic.Field(default_factory=dict)
    """Of each hub model."""
    identity: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The settings and hashes that must not change."""
    defaults: dict[str, Any] = pydantic.Field(default_factory=dict)
    """By dotted key, the values that the run began with, of settings whose defaults have changed since."""
    checkpointed: bool = False
    """Whether a checkpoint has ever been whole."""
    exported: int = 0
    """The step of `model/` or `adapter/`, if that is known."""

    def open_model(
        self, name: str, revision: str | None = None, tokenizer: str | None = None, **options: Any
    ) -> Pretrained:
        """At the commit and date on record; a model that is new to the record is put on it.

        That holds for the base model of an adapter too.
        """
        return open_pretrained(
            self._locate(name, revision),
            tokenizer=tokenizer and self._locate(tokenizer, None),
            date=self.date,
            find_base=self._locate,
            **options,
        )

    def _locate(self, name: str, revision: str | None) -> Source:
        key = f"{name}@{revision}" if revision else name
        source = locate(name, self.commits.get(key, revision))
        if source.commit:
            self.commits[key] = source.commit
        return source

    def identify(self, settings: Mapping[str, Any], folder: str) -> None:
        """Sets the identity, which must be the same on every host and as on record."""
        identity = traverse_util.flatten_dict(dict(settings), is_leaf=_is_users_own, sep=".")
        for host, other in enumerate(hosts.gather(identity)):
            if difference := _difference(identity, other, f"is {{!r}} here and {{!r}} on host {host}"):
                raise InputError(f"the hosts disagree: {difference}")
        if difference := _difference(self.identity, identity, "was {!r} and is now {!r}"):
            raise InputError(
                f"{folder} holds a different run: {difference}; change it back to resume, or choose another output_dir"
            )
        self.identity = identity


def _is_users_own(path: tuple[str, ...], _: Any) -> bool:
    """Such a group is compared whole, since a key that is new in it is a change."""
    return bool(path) and path[-1].endswith("arguments")


def _difference(first: dict[str, Any], second: dict[str, Any], wording: str) -> str | None:
    """A key that only one has is a setting that another version added."""
    key = next((key for key in first if key in second and first[key] != second[key]), None)
    if key is None:
        return None
    before, now = first[key], second[key]
    while isinstance(before, dict) and isinstance(now, dict) and before and now:
        inner = next(
            name for name in before | now if name not in before or name not in now or before[name] != now[name]
        )
        key, before, now = f"{key}.{inner}", before.get(inner), now.get(inner)
    return f"{key} {wording.format(before, now)}"


def read_record(folder: str) -> Record | None:
    """The record of the run in `folder`, if that has finished a step. Until then there is nothing to protect."""
    path, stored = epath.Path(folder), key_value_store(folder).read(FILE).result()
    if stored.state == "missing":
        if found := next((name for name in _OUTPUTS if (path / name).exists()), None):
            raise InputError(f"{folder} holds a {found} that is not this run's; choose another output_dir")
        return None
    try:
        record = Record.model_validate_json(stored.value)
        if "identity" not in record.model_fields_set:
            raise ValueError
    except ValueError as error:
        raise InputError(f"{folder} holds a {FILE} that is not a run's record; choose another output_dir") from error
    if record.format > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer jaxrlhf (format {record.format}); upgrade to resume it")
    if record.format == 1:
        record.identity, record.defaults = migrate_identity(record.identity)
        record.format = FORMAT_VERSION
    if record.checkpointed or any((path / name).exists() for name in ("model", "adapter")):
        record.checkpointed = True
        return record
    logged = (path / "metrics.jsonl").exists() and (path / "metrics.jsonl").stat().length
    return record if logged or any(path.glob("checkpoints/[0-9]*")) else None


def write_record(folder: str, record: Record) -> None:
    key_value_store(folder).write(FILE, record.model_dump_json(indent=2)).result()


def trained_model(name: str | Path) -> str:
    """What to open for `name`: the result in a run's folder or in its `best/`, or else `name` itself.

    The result is `model/`, or `adapter/` if the run does not merge. Such a run may still hold an older `model/`.
    """
    folder = Path(name)
    run = _run_of_results(folder)
    if run is None:
        return str(name)
    results = [folder / "model" / CONFIG, folder / "adapter" / ADAPTER_CONFIG]
    for manifest in results if _merges(run) else reversed(results):
        if manifest.exists():
            return str(manifest.parent)
    raise InputError(f"{name} holds no trained model yet; run its command again to finish it")


def record_of_model(name: str | Path) -> Record | None:
    """The record of the run behind `name`: its folder, its `best/`, or the `model/` or `adapter/` in either."""
    folder = Path(name)
    is_export = folder.name in ("model", "adapter") and not (folder / FILE).exists()
    run = _run_of_results(folder.parent if is_export else folder)
    return read_record(str(run)) if run else None


def _run_of_results(folder: Path) -> Path | None:
    """The run's folder, if `folder` is that or its `best/`."""
    run = folder.parent if folder.name.startswith("best") and not (folder / FILE).exists() else folder
    return run if (run / FILE).exists() else None


def _merges(run: Path) -> bool:
    """Whether the run exported a whole model when it last ran, by the config.yaml that it left."""
    try:
        return YAML(typ="safe", pure=True).load(run / "config.yaml")["lora"]["merge"]
    except OSError, KeyError, TypeError, YAMLError:
        return True

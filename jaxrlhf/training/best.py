"""`best/`: the model with the best held-out score so far."""

import itertools
import math
from typing import Any

import pydantic
from etils import epath
from ruamel.yaml import YAML, YAMLError

from jaxrlhf.errors import InputError
from jaxrlhf.io.claim import key_value_store
from jaxrlhf.io.logs import to_json
from jaxrlhf.training.config import JobConfig
from jaxrlhf.training.progress import Say

_FILE = "best/eval.json"


class _Note(pydantic.BaseModel, extra="allow"):
    step: int
    merit: float | None
    """The figure to maximise."""
    conditions: str | None = None
    """A hash of the held-out data and of how it was answered. Format 1 has none."""


class BestModel:
    """Scores are compared only under the same `conditions`. For the first host alone."""

    def __init__(self, config: JobConfig, conditions: str) -> None:
        self._folder, self._conditions = config.output_dir, conditions
        self._store = key_value_store(self._folder)
        stored = self._store.read(_FILE).result().value
        try:
            self._note = _Note.model_validate_json(stored) if stored else None
        except ValueError as error:
            raise InputError(f"{self._folder}/{_FILE} is damaged; move best/ away to go on") from error
        if self._note and self._note.conditions is None:
            self._write(self._note.model_dump() | {"conditions": conditions if self._had_same_settings(config) else ""})

    def is_beaten_by(self, merit: float, say: Say) -> bool:
        """A best model of other conditions cannot be compared, and cannot be made again, so it is moved aside."""
        if self._note and self._note.conditions != self._conditions:
            names = (f"best-step-{self._note.step}" + "-again" * count for count in itertools.count())
            aside = next(path for name in names if not (path := epath.Path(self._folder, name)).exists())
            epath.Path(self._folder, "best").rename(aside)
            say(f"The evaluation has changed, so best/ starts afresh. The earlier one is now {aside}")
            self._note = None
        return merit > (-math.inf if not self._note or self._note.merit is None else self._note.merit)

    def note(self, step: int, merit: float, metrics: dict[str, Any]) -> None:
        self._write({"step": step, "merit": merit, "conditions": self._conditions} | metrics)

    def _write(self, note: dict[str, Any]) -> None:
        self._store.write(_FILE, to_json(note)).result()
        self._note = _Note.model_validate(note)

    def _had_same_settings(self, config: JobConfig) -> bool:
        """By the config.yaml that the run left."""
        try:
            earlier = YAML(typ="safe", pure=True).load(self._store.read("config.yaml").result().value)["eval"]
        except KeyError, TypeError, YAMLError:
            return False
        now = config.to_dict()["eval"]
        return all(earlier.get(key) == now.get(key) for key in ("data", "sampling"))

"""What a report reads from a run's folder."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from ruamel.yaml import YAML, YAMLError

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io.claim import key_value_store
from jaxrlhf.redaction import redact


@dataclasses.dataclass(frozen=True)
class Run:
    folder: str
    settings: dict[str, Any]
    """By dotted key."""
    metrics: dict[str, np.ndarray]
    """A value for each logged step, `step` itself among them; NaN where there is none."""
    samples: dict[int, list[dict[str, Any]]]
    """Those of the first and of the last step that were recorded token by token."""
    window: int | None = None
    """The steps that `mean` averages over. By default, a tenth of them."""

    def mean(self, name: str, at: float) -> float:
        """Over one window of the steps: the first if `at` is 0, the last if it is 1. NaN if there is no such value."""
        values = self.metrics.get(name, np.empty(0))
        values = values[~np.isnan(values)]
        size = min(self.window or max(len(values) // 10, 1), len(values))
        start = round(at * (len(values) - size))
        return float(values[start : start + size].mean()) if len(values) else np.nan


def read_run(folder: str) -> Run:
    """It may be running, or have been killed: a line that is not whole yet is passed over."""
    try:
        store = key_value_store(folder)
        config, metrics, samples = (
            store.read(name).result().value for name in ("config.yaml", "metrics.jsonl", "samples.jsonl")
        )
        rows = [json.loads(line) for line in _whole_lines(metrics)]
        names = dict.fromkeys(["step", *(name for row in rows for name in row)])
        columns = {name: np.array([row.get(name) for row in rows], float) for name in names}
        settings = flatten_settings(YAML(typ="safe", pure=True).load(config) or {})
        lines = [line for line in _whole_lines(samples) if b'"per_token": {"text": ' in line]
        shown = _one_step(iter(lines)) | _one_step(reversed(lines))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError, YAMLError) as error:
        raise InputError(f"cannot read the run in {folder}: {first_line(error)}") from error
    if not rows or np.isnan(columns["step"]).any():
        raise InputError(f"{folder} holds no metrics.jsonl with a finished step; give a run's output_dir")
    return Run(folder, settings, columns, shown)


def _whole_lines(content: bytes) -> list[bytes]:
    return [line for line in content.split(b"\n")[:-1] if line.strip() and b"\0" not in line]


def _one_step(lines: Iterator[bytes]) -> dict[int, list[dict[str, Any]]]:
    """The records of the step that `lines` begin with. The rest are not parsed."""
    found: dict[int, list[dict[str, Any]]] = {}
    for record in map(json.loads, lines):
        if found and record["step"] not in found:
            break
        found.setdefault(record["step"], []).append(record)
    return found


def flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """By dotted key. The config.yaml of a format 1 run may hold secrets, which are left out."""
    rewards = [reward | {"arguments": redact(reward.get("arguments", {}))} for reward in settings.get("rewards", ())]
    return dict(_flatten(settings | {"rewards": rewards}))


def _flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
        if isinstance(value, dict) or key == "rewards":
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

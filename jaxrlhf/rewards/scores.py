"""Checking what a reward returned."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from jaxrlhf.errors import InputError
from jaxrlhf.redaction import hide_secrets
from jaxrlhf.rewards.blame import blame
from jaxrlhf.rewards.completions import Completions

Score = float | list[float] | None
"""For one response: a number, one for each token, or None where the reward does not apply."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def checked(result: Any, name: str, batch: Completions) -> list[Score]:
    """What a reward returned, as plain finite floats."""
    with blame(f"reward {name}"):  # A generator runs the user's code only now.
        values = _plain(result)
    if not isinstance(values, list) or len(values) != len(batch.ids):
        got = f"{len(values)} scores" if isinstance(values, list) else _brief(values)
        raise InputError(f"reward {name} returned {got} for {len(batch.ids)} completions; it must return one for each")
    scores: list[Score] = []
    for index, (value, ids) in enumerate(zip(values, batch.ids, strict=True)):
        with blame(f"reward {name}"):
            value = _plain(value)
        numbers = [_as_float(x) for x in (value if isinstance(value, list) else [value])]
        wrong_length = isinstance(value, list) and len(value) != len(ids)
        if value is not None and (wrong_length or not all(abs(x) <= _FLOAT32_MAX for x in numbers)):
            raise InputError(
                f"reward {name} returned {_brief(value)} for sample {batch.rows[index]} "
                f"({batch.table.where(index)}, completion {_brief(batch.texts[index])}); return a finite number, "
                f"one for each of its {len(ids)} tokens, or None to leave it out"
            )
        scores.append(None if value is None else numbers if isinstance(value, list) else numbers[0])
    return scores


def _plain(value: Any) -> Any:
    """Arrays, tensors and whatever else has items in order become lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    in_order = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)
    return list(value) if in_order else value


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except Exception:
        return math.nan


def _brief(value: Any) -> str:
    return reprlib.repr(hide_secrets(value))

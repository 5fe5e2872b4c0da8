"""Curves, scaled to the unit square for the page to draw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrlhf.report.runs import Run

_MOST_POINTS = 200
_TITLES = {
    "reward/score": "Score",
    "kl/sequence": "KL from the reference",
    "policy/entropy": "Entropy per token",
    "response/length": "Response length",
    "response/finished": "Share finished",
    "reward/equal_groups": "Share of groups with equal scores",
    "eval/score": "Held-out score",
    "value/explained_variance": "Variance that the critic explains",
    "loss/total": "Loss",
    "accuracy": "Accuracy",
    "eval/loss": "Held-out loss",
    "eval/accuracy": "Held-out accuracy",
}


class Chart(NamedTuple):
    title: str
    x_name: str
    y_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[int, np.ndarray]
    """By the run's index: [points, 2]."""


def charts(runs: Sequence[Run]) -> tuple[list[Chart], list[Chart]]:
    """Those to show, and one for every other metric."""
    main = [_chart(runs, title, "step", name) for name, title in _TITLES.items()]
    main.insert(2, _chart(runs, "Reward against KL", "kl/sequence", "reward/score"))
    others = sorted({name for run in runs for name in run.metrics} - {"step", *_TITLES})
    return list(filter(None, main)), list(filter(None, (_chart(runs, name, "step", name) for name in others)))


def _chart(runs: Sequence[Run], title: str, x_name: str, y_name: str) -> Chart | None:
    lines = {}
    for index, run in enumerate(runs):
        if x_name in run.metrics and y_name in run.metrics:
            points = np.stack([run.metrics[x_name], run.metrics[y_name]], -1)
            if len(points := points[np.isfinite(points).all(-1)]):
                # Against anything but the step, single steps would make a tangle.
                parts = np.array_split(points, min(len(points), _MOST_POINTS if x_name == "step" else 20))
                lines[index] = np.stack([part.mean(0) for part in parts])
    if not lines:
        return None
    ticks = [_ticks(values) for values in np.concatenate(list(lines.values())).T]
    low, high = (np.array([axis[end] for axis in ticks]) for end in (0, -1))
    x_ticks, y_ticks = ([(n / (len(axis) - 1), f"{value:.6g}") for n, value in enumerate(axis)] for axis in ticks)
    return Chart(title, x_name, y_name, x_ticks, y_ticks, {n: (x - low) / (high - low) for n, x in lines.items()})


def _ticks(values: np.ndarray) -> np.ndarray:
    """Round numbers, evenly spaced, that enclose `values`."""
    low, high = values.min(), values.max()
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if 4.5 * power * factor >= high - low)
    return spacing * np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1)

"""Watching a run's metrics while it goes on."""

import collections
import math
from typing import Any

import numpy as np

from jaxrlhf.errors import TrainingError
from jaxrlhf.report.findings import findings
from jaxrlhf.report.runs import Run, flatten_settings
from jaxrlhf.training.config import JobConfig
from jaxrlhf.training.progress import Say

_FIRST_WARNING_STEP = 10
_WINDOW = 5
"""Steps that a warning averages over: few, so that it comes soon after its cause."""
_WATCHED = ("reward/", "kl/", "policy/entropy", "response/", "value/explained", "optimizer/skipped")


class Monitor:
    """It is given every step of the run, also those before a resume."""

    def __init__(self, config: JobConfig) -> None:
        self._config = config
        self._settings = flatten_settings(config.to_dict())
        self._history: dict[str, list[float]] = collections.defaultdict(list)
        self._said: set[str] = set()
        self.latest: dict[str, Any] = {"step": 0}
        self._idle_steps = 0
        """How many of the latest steps made no update."""

    def add(self, metrics: dict[str, Any]) -> None:
        self.latest = metrics
        updates = metrics.get("optimizer/updates", not metrics.get("optimizer/skipped"))
        self._idle_steps = 0 if updates else self._idle_steps + 1
        for name, value in metrics.items():
            if name.startswith(_WATCHED):
                self._history[name].append(value if isinstance(value, int | float) else math.nan)

    def warn(self, say: Say) -> None:
        """Says each of the report's warnings once, when it first holds."""
        if self.latest["step"] < _FIRST_WARNING_STEP:
            return
        metrics = {name: np.array(values, float) for name, values in self._history.items()}
        for title, text in findings(Run(self._config.output_dir, self._settings, metrics, {}, window=_WINDOW)):
            if title not in self._said:
                self._said.add(title)
                say(f"warning: {title}. {text}")

    def check_learning(self) -> None:
        """Raises if too many steps in a row have made no update, or if a whole run has made none."""
        config, idle, latest = self._config, self._idle_steps, self.latest
        if idle < min(config.max_skipped_updates, config.steps):
            return
        if latest.get("optimizer/skipped"):
            cause = "the gradients were not finite; look for huge rewards or too high a learning rate"
        elif latest.get("reward/scored") == 0:
            cause = "every reward with a weight gave None for every response"
        elif latest.get("response/finished") == 0 and self._settings.get("unfinished.drop"):
            cause = "no response finished, and unfinished.drop left them all out; raise sampling.max_new_tokens"
        else:
            cause = "the first minibatch of each was already past algorithm.max_approx_kl"
        raise TrainingError(f"{idle} step(s) in a row made no update: {cause}")

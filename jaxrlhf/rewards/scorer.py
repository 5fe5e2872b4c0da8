"""The weighted sum of a run's rewards."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.rewards.classifier import ClassifierReward
from jaxrlhf.rewards.completions import Completions, Reward
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.functions import Importer, jax_reward, python_reward

_BUILT_IN_METRICS = ("score", "std", "scored", "penalized")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Scores(NamedTuple):
    total: np.ndarray
    scored: np.ndarray
    """False where every part with a weight gave None."""
    parts: dict[str, list[float | None]]
    """Before weighting."""


class Scorer:
    """Building one imports and checks every reward. `load` then reads the reward models' weights."""

    def __init__(self, configs: Sequence[RewardConfig], dataset: Dataset, ppo: PPOConfig) -> None:
        self.ppo = ppo
        self.rewards: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        find = Importer()
        for config in configs:
            name = self._unique(config.name or config.own_name)
            self.weights[name] = config.weight
            if config.function is not None:
                self.rewards[name] = python_reward(find(config.function), name, dataset.columns)
            elif config.jax_function is not None:
                self.rewards[name] = jax_reward(find(config.jax_function), name)
            else:
                model = open_pretrained(str(config.model))
                self.rewards[name] = ClassifierReward(model, config, name, dataset, ppo.sampling.max_new_tokens)

    @property
    def classifiers(self) -> list[ClassifierReward]:
        return [reward for reward in self.rewards.values() if isinstance(reward, ClassifierReward)]

    def load(self, mesh: Mesh) -> None:
        for classifier in self.classifiers:
            classifier.load(mesh, self.ppo.dtype, self.ppo.microbatch_tokens, self.ppo.batch.rows)

    def __call__(self, batch: Completions) -> Scores:
        parts = {name: _checked(reward(batch), name, batch) for name, reward in self.rewards.items()}
        values, weights = np.array(list(parts.values()), float), np.array(list(self.weights.values()))
        scored = (~np.isnan(values[weights != 0])).any(0)
        return Scores((weights @ np.nan_to_num(values)).astype(np.float32), scored, parts)

    def _unique(self, name: str) -> str:
        taken = (*_BUILT_IN_METRICS, *self.rewards)
        return next(
            option for option in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if option not in taken
        )


def _checked(result: Any, name: str, batch: Completions) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(batch.ids):
        got = f"{len(values)} scores" if isinstance(values, list | tuple) else reprlib.repr(values)
        raise InputError(f"reward {name} returned {got} for {len(batch.ids)} completions; it must return one for each")
    for index, value in enumerate(values):
        if value is not None and not abs(_as_float(value)) <= _FLOAT32_MAX:
            raise InputError(
                f"reward {name} returned {reprlib.repr(value)} for sample {index} ({batch.origins[index]}, completion "
                f"{reprlib.repr(batch.texts[index])}); return a finite number, or None to leave it out"
            )
    return [None if value is None else float(value) for value in values]


def _as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan

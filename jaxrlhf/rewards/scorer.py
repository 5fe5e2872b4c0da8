"""The weighted sum of a run's rewards."""

import collections
import contextlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained, open_pretrained
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.rewards.builtin import make_builtin
from jaxrlhf.rewards.classifier import ClassifierReward
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.functions import FunctionReward, Score, checked
from jaxrlhf.rewards.importing import Importer, blame

_OWN_METRICS = ("score", "std", "scored", "penalized", "equal_groups")


class Scores(NamedTuple):
    """Of the whole batch, on every host."""

    per_token: np.ndarray
    """The weighted sum, with each number for a whole response on its last token."""
    scored: np.ndarray
    """False where every part with a weight gave None."""
    parts: dict[str, list[float | None]]
    """Each response's total, before weighting."""
    metrics: dict[str, float | None]

    @property
    def total(self) -> np.ndarray:
        return self.per_token.sum(-1)


class JaxReward:
    def __init__(self, function: Callable[[Rollout], jax.Array], name: str) -> None:
        self.compiled, self.name = jax.jit(function), name

    def __call__(self, batch: Completions, rollout: Rollout) -> Any:
        hosts.gather()
        with blame(f"reward {self.name}"):
            scores = hosts.fetch(self.compiled(rollout))
        if np.shape(scores) == rollout.mask.shape:
            return [row[: len(ids)] for row, ids in zip(scores[batch.rows], batch.ids, strict=True)]
        return scores[batch.rows] if np.shape(scores) == rollout.finished.shape else scores


class Scorer:
    """Building one imports and checks every reward. `load` then reads the reward models' weights."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        dataset: Dataset,
        max_new_tokens: int,
        open_model: Callable[..., Pretrained] = open_pretrained,
    ) -> None:
        self.rewards: dict[str, Any] = {}
        self.weights: dict[str, float] = {}
        find, self._configs, self._columns = Importer(), configs, set(dataset.table.columns)
        for config in configs:
            name = self._unique(config.name or config.own_name)
            self.weights[name] = config.weight
            if config.function is not None:
                self.rewards[name] = FunctionReward(find(config.function), config, name, dataset.table)
            elif config.builtin is not None:
                self.rewards[name] = make_builtin(config.builtin, dataset.table, config.arguments)
            elif config.jax_function is not None:
                self.rewards[name] = JaxReward(find(config.jax_function), name)
            else:
                model = open_model(config.model, revision=config.revision)
                self.rewards[name] = ClassifierReward(model, config, name, dataset, max_new_tokens)

    @property
    def classifiers(self) -> list[ClassifierReward]:
        return [reward for reward in self.rewards.values() if isinstance(reward, ClassifierReward)]

    def admit(self, dataset: Dataset, max_new_tokens: int) -> None:
        """Checks that the rewards can also score responses to `dataset`."""
        if missing := self._columns - set(dataset.table.columns):
            raise InputError(f"{dataset.table.name} lacks the column {min(missing)!r}, which the training data has")
        for config in self._configs:
            if config.builtin:
                make_builtin(config.builtin, dataset.table, config.arguments)
        for classifier in self.classifiers:
            classifier.admit(dataset, max_new_tokens)

    def load(self, mesh: Mesh, config: PPOConfig) -> None:
        for classifier in self.classifiers:
            classifier.load(mesh, config.dtype, config.microbatch_tokens, config.batch.rows)

    def __call__(self, batch: Completions, rollout: Rollout) -> Scores:
        shared = hosts.gather((self._own_scores(batch, rollout), [len(ids) for ids in batch.ids], batch.metrics))
        lengths = [length for _, part, _ in shared for length in part]
        per_token, scored = np.zeros(rollout.mask.shape), np.zeros(len(lengths), bool)
        logged: dict[str, list[float]] = collections.defaultdict(list)
        parts = {}
        for *_, metrics in shared:
            for name, values in metrics.items():
                logged[name] += values
        for name, weight in self.weights.items():
            scores = [score for part, *_ in shared for score in part[name]]
            for row, (score, length) in enumerate(zip(scores, lengths, strict=True)):
                if score is not None and weight:
                    per_token[row, length - np.size(score) : length] += weight * np.array(score)
                    scored[row] = True
            parts[name] = [sum(score) if isinstance(score, list) else score for score in scores]
            logged[f"reward/{name}"] = [score for score in parts[name] if score is not None]
        means = {name: statistics.fmean(values) if values else None for name, values in logged.items()}
        return Scores(per_token.astype(np.float32), scored, parts, means)

    def _own_scores(self, batch: Completions, rollout: Rollout) -> dict[str, list[Score]]:
        """Async functions run while the others do."""
        with contextlib.ExitStack() as stack:
            running = {name: x.start(batch) for name, x in self.rewards.items() if getattr(x, "is_async", False)}
            for calls in running.values():
                stack.callback(calls.cancel)
            scores = {
                name: checked(reward(batch, rollout) if isinstance(reward, JaxReward) else reward(batch), name, batch)
                for name, reward in self.rewards.items()
                if name not in running
            }
            return scores | {name: self.rewards[name].finish(batch, calls) for name, calls in running.items()}

    def _unique(self, name: str) -> str:
        taken = (*_OWN_METRICS, *self.rewards)
        options = (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2)))
        return next(option for option in options if option not in taken)

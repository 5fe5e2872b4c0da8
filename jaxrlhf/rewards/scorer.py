"""The weighted sum of a run's rewards."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.fingerprints import describe_callable
from jaxrlhf.io.pretrained import Pretrained, open_pretrained
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.io.tables import Table
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.redaction import expand, note_environment, note_secrets, redact
from jaxrlhf.rewards.blame import blame
from jaxrlhf.rewards.builtin import column_of, make_builtin
from jaxrlhf.rewards.classifier import ClassifierReward
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.functions import FunctionReward
from jaxrlhf.rewards.importing import Importer
from jaxrlhf.rewards.scores import Score, checked
from jaxrlhf.rewards.watchdog import call_watched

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
        self.compiled = jax.jit(lambda rollout: function(rollout))  # A callable object need not be hashable.
        self.name = name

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
        self.built_with: dict[str, Any] = {}
        """For each function, the arguments that it was made with, such as a partial's."""
        self._configs: dict[str, RewardConfig] = {}
        self._columns = set(dataset.table.columns)
        find = Importer()
        note_environment()
        for config in configs:
            name = self._unique(config.name or config.own_name)
            self.weights[name] = config.weight
            self._configs[name] = config
            if config.function is not None:
                function = self._note_function(name, find(config.function))
                self.rewards[name] = FunctionReward(function, config, name, dataset.table)
            elif config.builtin is not None:
                self.rewards[name] = make_builtin(config.builtin, dataset.table, expand(config.arguments))
            elif config.jax_function is not None:
                self.rewards[name] = JaxReward(self._note_function(name, find(config.jax_function)), name)
            else:
                model = open_model(config.model, revision=config.revision)
                self.rewards[name] = ClassifierReward(model, config, name, dataset, max_new_tokens)

    def _note_function(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        described = describe_callable(function)
        note_secrets(described)
        self.built_with[name] = redact(described, keep_references=False)
        return function

    @property
    def classifiers(self) -> list[ClassifierReward]:
        return [reward for reward in self.rewards.values() if isinstance(reward, ClassifierReward)]

    def columns_read(self, table: Table) -> list[str]:
        """Those that some reward takes. A function with `**kwargs` takes them all."""
        names = []
        for name, config in self._configs.items():
            if config.function is not None:
                names += self.rewards[name].sources.values()
            elif config.builtin is not None:
                names += column_of(config.builtin, expand(config.arguments))
        return list(filter(None, map(table.find, names)))

    def admit(self, dataset: Dataset, max_new_tokens: int) -> None:
        """Checks that the rewards can also score responses to `dataset`."""
        if missing := self._columns - set(dataset.table.columns):
            raise InputError(f"{dataset.table.name} lacks the column {min(missing)!r}, which the training data has")
        for config in self._configs.values():
            if config.builtin:
                make_builtin(config.builtin, dataset.table, expand(config.arguments))
        for classifier in self.classifiers:
            classifier.admit(dataset, max_new_tokens)

    def load(self, mesh: Mesh, config: PPOConfig) -> None:
        for classifier in self.classifiers:
            classifier.load(mesh, config.dtype, config.microbatch_tokens, config.batch.rows)

    def __call__(self, batch: Completions, rollout: Rollout) -> Scores:
        shared = hosts.gather((self._own_scores(batch, rollout), [len(ids) for ids in batch.ids], batch.metrics))
        lengths = [length for _, part, _ in shared for length in part]
        per_token, scored = np.zeros((len(lengths), rollout.mask.shape[1])), np.zeros(len(lengths), bool)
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
        means = {name: sum(values) / len(values) if values else None for name, values in logged.items()}
        return Scores(per_token.astype(np.float32), scored, parts, means)

    def _own_scores(self, batch: Completions, rollout: Rollout) -> dict[str, list[Score]]:
        """Async functions run while the others do."""
        with contextlib.ExitStack() as stack:
            running = {name: x.start(batch) for name, x in self.rewards.items() if getattr(x, "is_async", False)}
            for calls in running.values():
                stack.callback(calls.cancel)
            scores = {name: self._scores_of(name, batch, rollout) for name in self.rewards if name not in running}
            return scores | {name: self.rewards[name].finish(batch, calls) for name, calls in running.items()}

    def _scores_of(self, name: str, batch: Completions, rollout: Rollout) -> list[Score]:
        reward, config = self.rewards[name], self._configs[name]
        match config.kind:
            case "function":
                return reward(batch)
            case "builtin":
                result = call_watched(functools.partial(reward, batch), f"reward {name}", config.timeout)
            case "jax_function":
                result = reward(batch, rollout)
            case _:
                result = reward(batch)
        return checked(result, name, batch)

    def _unique(self, name: str) -> str:
        taken = (*_OWN_METRICS, *self.rewards)
        options = (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2)))
        return next(option for option in options if option not in taken)

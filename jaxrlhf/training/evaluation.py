"""A policy's responses to every held-out prompt, scored."""

import dataclasses
import hashlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrlhf import hosts
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.ppo.config import BatchConfig
from jaxrlhf.ppo.rollout import Rollout, rollout, rollout_from_tokens
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.rewards.completions import TrainerState, decode_responses
from jaxrlhf.rewards.scorer import Scorer
from jaxrlhf.sharding import shard_count
from jaxrlhf.training.config import RunConfig

_FIRST_KEY = 2**30  # Counted as steps that no run reaches, so that evaluation repeats none of training's draws.


class Answers(NamedTuple):
    """An entry for each held-out prompt. A missing score is NaN."""

    texts: list[str]
    score: np.ndarray
    kl: np.ndarray
    length: np.ndarray
    finished: np.ndarray
    parts: dict[str, np.ndarray]

    def means(self) -> dict[str, float]:
        columns = {name: getattr(self, name) for name in ("score", "kl", "length", "finished")}
        columns |= {f"reward/{name}": values for name, values in self.parts.items()}
        return {name: float(np.nanmean(x)) if not np.isnan(x).all() else float("nan") for name, x in columns.items()}


@dataclasses.dataclass(frozen=True)
class Evaluator:
    dataset: Dataset
    scorer: Scorer
    config: RunConfig
    training_width: int
    """Of the training prompts."""

    def conditions(self) -> str:
        """A hash of what is asked and how it is answered."""
        settings = self.config.eval_sampling.model_dump_json(), self.config.eval.sampling.greedy
        return f"sha256:{hashlib.sha256(f'{self.dataset.table.fingerprint()} {settings}'.encode()).hexdigest()}"

    def __call__(self, state: PPOState, progress: TrainerState) -> Answers:
        """Every call draws with the same keys, so a difference between two is the policies' alone."""
        total, size = len(self.dataset.table), self._batch_size()
        # The devices get batches of one shape, which they can share evenly. What pads them is never scored.
        shards = shard_count("batch", jax.typeof(state.step).sharding.mesh)
        padded = shards * math.ceil(size / shards)
        batches = []
        for start in range(0, total, size):
            rows = list(range(start, min(start + size, total)))
            key_step = jax.device_put(np.int32(_FIRST_KEY + start), state.step.sharding)
            keyed = state.replace(critic={}, opt_state={}, step=key_step)
            experience = self._respond(keyed, np.resize(rows, padded).tolist())
            batches.append(self._score(experience, rows, progress))
        texts, *columns = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        return Answers(texts.tolist(), *columns)

    def _batch_size(self) -> int:
        """Even batches, each with no more rows or cached tokens than a training step has, and so within its memory."""
        batch, total = self.config.batch, len(self.dataset.table)
        in_training = batch.prompts * self.training_width + batch.rows * self.config.sampling.max_new_tokens
        fitting = in_training // (self.dataset.width + self.config.eval_sampling.max_new_tokens)
        return math.ceil(total / math.ceil(total / max(min(fitting, batch.rows), 1)))

    def _respond(self, state: PPOState, rows: list[int]) -> Rollout:
        config, architecture = self.config, self.dataset.model.architecture
        settings = config.ppo.model_copy(
            update={"sampling": config.eval_sampling, "batch": BatchConfig(prompts=len(rows))}
        )
        if not config.eval.sampling.greedy:
            return rollout(state, self.dataset.batch(rows), architecture, settings)
        greedy = settings.model_copy(update={"sampling": settings.sampling.model_copy(update={"top_k": 1})})
        drawn = rollout(state, self.dataset.batch(rows), architecture, greedy)
        # The KL is that of the whole distributions, along the greedy response.
        return rollout_from_tokens(state, drawn.prompts, drawn.responses, architecture, settings)

    def _score(self, experience: Rollout, rows: list[int], progress: TrainerState) -> tuple[Any, ...]:
        """The fields of `Answers`, for the first responses of `experience`, which answer `rows`."""
        fetched = hosts.fetch((experience.prompts, experience.responses, experience.kl, experience.finished))
        prompts, responses, kl, finished = jax.tree.map(lambda x: x[: len(rows)], fetched)
        batch = decode_responses(prompts, responses, self.dataset, rows, progress)
        scores = self.scorer(batch, experience)
        parts = {name: np.array(values, float) for name, values in scores.parts.items()}
        texts = np.array(hosts.concatenate(batch.texts), object)
        return texts, np.where(scores.scored, scores.total, np.nan), kl.sum(-1), responses.lengths, finished, parts

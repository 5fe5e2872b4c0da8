"""A policy's responses to every held-out prompt, scored."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrlhf import hosts
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.ppo.config import BatchConfig, PPOConfig
from jaxrlhf.ppo.rollout import rollout, rollout_from_tokens
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.rewards.completions import TrainerState, decode_responses
from jaxrlhf.rewards.scorer import Scorer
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

    def __call__(self, state: PPOState, progress: TrainerState) -> Answers:
        """Every call draws with the same keys, so a difference between two is the policies' alone."""
        settings, size, architecture = self._settings(), len(self.dataset.table), self.dataset.model.architecture
        greedy, batches = self.config.eval.sampling.greedy, []
        drawing = (
            settings.model_copy(update={"sampling": settings.sampling.model_copy(update={"top_k": 1})})
            if greedy
            else settings
        )
        for start in range(0, size, settings.batch.prompts):
            rows = [row % size for row in range(start, start + settings.batch.prompts)]  # The last batch wraps round.
            keyed = state.replace(
                critic={}, opt_state={}, step=jax.device_put(np.int32(_FIRST_KEY + start), state.step.sharding)
            )
            experience = rollout(keyed, self.dataset.batch(rows), architecture, drawing)
            if greedy:  # The KL is that of the whole distributions, along the greedy response.
                experience = rollout_from_tokens(
                    keyed, experience.prompts, experience.responses, architecture, settings
                )
            batch = decode_responses(experience.prompts, experience.responses, self.dataset, rows, progress)
            scores = self.scorer(batch, experience)
            kl, lengths, finished = hosts.fetch((experience.kl, experience.responses.lengths, experience.finished))
            parts = {name: np.array(values, float) for name, values in scores.parts.items()}
            texts = np.array(hosts.concatenate(batch.texts), object)
            batches.append((texts, np.where(scores.scored, scores.total, np.nan), kl.sum(-1), lengths, finished, parts))
        texts, *columns = jax.tree.map(lambda *parts: np.concatenate(parts)[:size], *batches)
        return Answers(texts.tolist(), *columns)

    def _settings(self) -> PPOConfig:
        config = self.config
        changes: dict[str, Any] = {"sampling": config.eval_sampling, "batch": BatchConfig(prompts=config.batch.rows)}
        return config.ppo.model_copy(update=changes)

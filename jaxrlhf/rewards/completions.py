"""What every reward is given."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrlhf.io.prompts import Dataset
from jaxrlhf.io.text import Prompt, decode_continuation
from jaxrlhf.ppo.rollout import Rollout


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that tell a reward function how far the run is."""

    global_step: int
    """The steps finished so far."""
    max_steps: int
    epoch: float


@dataclasses.dataclass(frozen=True)
class Completions:
    """One step's responses, with an entry for each in every list."""

    rollout: Rollout
    prompts: list[Prompt]
    texts: list[str]
    ids: list[list[int]]
    finished: list[bool]
    columns: dict[str, list[Any]]
    origins: list[str]
    """Where each prompt is in the data, for error messages."""
    trainer_state: TrainerState
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """What rewards log beside their scores. Each list is averaged."""
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """Columns that rewards add to the samples."""

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras.setdefault(column, []).extend(values)


Reward = Callable[[Completions], Sequence[Any]]
"""Gives a number for each response, or None where it does not apply."""


def decode_rollout(
    rollout: Rollout, dataset: Dataset, rows: np.ndarray, tokenizer: Any, trainer_state: TrainerState
) -> Completions:
    """`rows` are the dataset's rows whose prompts `rollout` answers."""
    ids = rollout.responses.to_lists()
    rows = np.repeat(rows, len(ids) // len(rows))
    contexts = [dataset.ids[row] if isinstance(dataset.prompts[row], str) else [] for row in rows]
    return Completions(
        rollout=rollout,
        prompts=[dataset.prompts[row] for row in rows],
        texts=[decode_continuation(tokenizer, *pair) for pair in zip(contexts, ids, strict=True)],
        ids=ids,
        finished=np.asarray(rollout.finished).tolist(),
        columns={name: [values[row] for row in rows] for name, values in dataset.columns.items()},
        origins=[dataset.where(row) for row in rows],
        trainer_state=trainer_state,
    )

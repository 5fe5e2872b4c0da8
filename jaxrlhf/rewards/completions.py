"""What every reward is given."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pydantic_core

from jaxrlhf import hosts
from jaxrlhf.io.conversations import Conversation
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.io.tables import Table
from jaxrlhf.io.text import Prompt
from jaxrlhf.models.layout import Sequences
from jaxrlhf.redaction import hide_secrets


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that tell a reward function how far the run is."""

    global_step: int
    """The steps finished so far."""
    max_steps: int
    epoch: float


@dataclasses.dataclass(frozen=True)
class Completions:
    """This host's share of a step's responses, with an entry for each in every list and in the table."""

    rows: range
    """Their places in the step's batch."""
    table: Table
    inputs: list[str | Conversation]
    """The prompts with their tools and template arguments."""
    texts: list[str]
    ids: list[list[int]]
    finished: list[bool]
    trainer_state: TrainerState
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """What rewards log beside their scores. Each list is averaged."""
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """Columns that rewards add to the samples."""

    @property
    def prompts(self) -> list[Prompt]:
        return self.table.columns["prompt"]

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(hide_secrets(str(name)), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """The values become JSON here, so that one which cannot fails inside the reward that logged it."""
        as_json = pydantic_core.to_jsonable_python(list(values), fallback=str, bytes_mode="base64")
        self.extras.setdefault(str(column), []).extend(hide_secrets(as_json))

    def part(self, span: slice) -> "Completions":
        """Some of the responses, with logs of their own."""
        table = self.table.select(range(len(self.rows))[span])
        responses = (self.texts[span], self.ids[span], self.finished[span])
        return Completions(self.rows[span], table, self.inputs[span], *responses, self.trainer_state)

    def absorb_logs(self, part: "Completions") -> None:
        for name, values in part.metrics.items():
            self.metrics.setdefault(name, []).extend(values)
        for column, values in part.extras.items():
            self.extras.setdefault(column, []).extend(values)


def decode_responses(
    prompts: Sequences, responses: Sequences, dataset: Dataset, rows: Sequence[int], trainer_state: TrainerState
) -> Completions:
    """`rows` are the dataset's rows that were answered. All the samples of a prompt go to one host."""
    prompts, responses = hosts.fetch((prompts, responses))
    siblings, share = len(responses.lengths) // len(rows), hosts.own_share(len(rows))
    own = slice(share.start * siblings, share.stop * siblings)
    prompts = jax.tree.map(lambda x: x[share.start : share.stop], prompts)
    responses, model = jax.tree.map(lambda x: x[own], responses), dataset.model
    texts, ids = model.decode(responses, None if dataset.is_chat else prompts), responses.to_lists()
    finished = [row[-1] in model.architecture.stop_ids for row in ids]
    answered = np.repeat(rows, siblings)[own].tolist()
    table, inputs = dataset.table.select(answered), [dataset.inputs[row] for row in answered]
    return Completions(range(own.start, own.stop), table, inputs, texts, ids, finished, trainer_state)

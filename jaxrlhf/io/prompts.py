"""From a table's rows to prompts, and from prompts to each step's batch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.columns import RowConfig
from jaxrlhf.io.conversations import Conversation, Messages
from jaxrlhf.io.layouts import Layout
from jaxrlhf.io.leftovers import Leftovers
from jaxrlhf.io.omissions import OmissionCheck, shape_of
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.rendering import Renderer
from jaxrlhf.io.tables import Table, about_row, read_table
from jaxrlhf.io.text import check_text_size
from jaxrlhf.limits import MAX_TEXT_BYTES, MEGABYTE
from jaxrlhf.models.layout import Sequences

MEASURED = 20_000
"""Tokenising every prompt of a large file would delay the start. This many of the longest are measured."""
_SPECIAL_TOKENS = 8
"""Room for those that a tokenizer adds to raw text."""


class DataConfig(RowConfig):
    """The prompts. Reward functions get the other columns."""

    max_prompt_tokens: int | None = pydantic.Field(None, ge=1)
    """By default, what the model's context leaves after `max_new_tokens`."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    table: Table
    """Its `prompt` column holds the prompts as reward functions get them: texts, or lists of messages."""
    inputs: list[str | Conversation]
    """The same prompts, with their tools and template arguments."""
    model: Pretrained
    width: int
    samples: list[int]
    """Rows that stand for all in a check: those with the most text, and one of each shape of conversation."""
    leftovers: Leftovers
    reading: dict[str, str | None]
    """What the table's fingerprint does not tell: the columns of tools and template arguments, and `Layout.ending`."""

    @property
    def prompts(self) -> list[str | Messages]:
        return self.table.columns["prompt"]

    @property
    def is_chat(self) -> bool:
        return isinstance(self.inputs[0], Conversation)

    def encode(self, rows: Sequence[int]) -> list[list[int]]:
        return _encode(self.table, self.inputs, rows, self.model.renderer)

    def encode_share(self, rows: Sequence[int]) -> list[list[int]]:
        """The ids of this host's share of `rows`."""
        return self.encode([rows[index] for index in hosts.own_share(len(rows))])

    def batch(self, rows: Sequence[int], encoded_share: list[list[int]] | None = None) -> Sequences:
        """Each host tokenises its share of `rows`, unless it has done so already, and gets all of them."""
        ids = hosts.concatenate(encoded_share or self.encode_share(rows))
        # A prompt that was not measured may need more tokens than all that were, at the price of a compilation.
        return Sequences.from_lists(ids, max(self.width, *map(len, ids)))


@functools.lru_cache(1)
def _shuffled(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def rows_for_step(size: int, seed: int, step: int, count: int) -> list[int]:
    """The rows of a step, counted from 0: a function of its arguments alone, so a resume needs no data state.

    Each epoch is a new shuffle, less the remainder that would not fill a step. A row appears twice in a step only if
    there are fewer than `count`.
    """
    epoch, index = divmod(step, max(size // count, 1))
    return np.resize(_shuffled(seed, epoch, size)[index * count : (index + 1) * count], count).tolist()


def load_prompts(config: DataConfig, model: Pretrained, max_new_tokens: int, table: Table | None = None) -> Dataset:
    """Of `table`, or else of the rows that `config` names. It finds every prompt that is bad or too long."""
    renderer = model.renderer
    reader = _PromptReader(table or read_table(config, config.expected_columns("prompt")), config, renderer)
    table, inputs, sizes = reader.read_all()
    context = model.architecture.context
    limit = min(config.max_prompt_tokens or context, context - max_new_tokens)

    order = np.argsort(-sizes, kind="stable")
    lengths = np.zeros(len(table), int)
    measured = np.sort(order[: np.count_nonzero(sizes > limit) + MEASURED])
    suspects = np.flatnonzero(sizes > limit).tolist()
    far_longer = [row for row in suspects if model.codec.is_far_longer(inputs[row], limit)]
    lengths[far_longer] = limit + 1
    measured = np.setdiff1d(measured, far_longer).astype(int)
    own = measured[hosts.own_share(len(measured))]
    # About a megabyte is tokenised at a time, since that takes over a hundred times its size in memory.
    batches = np.split(own, np.flatnonzero(np.diff(np.cumsum(sizes[own]) // MEGABYTE)) + 1)
    encoded = (ids for batch in batches for ids in _encode(table, inputs, batch.tolist(), renderer))
    lengths[measured] = hosts.concatenate(list(map(len, encoded)))
    too_long = lengths > limit
    if too_long.any() and (config.too_long == "error" or too_long.all()):
        row = int(too_long.argmax())
        count = f"over {2 * limit}" if row in far_longer else lengths[row]
        cause = (
            f"the prompt's {count} tokens and sampling.max_new_tokens ({max_new_tokens}) exceed the model's "
            f"context of {context}"
        )
        if limit == config.max_prompt_tokens:
            cause = f"the prompt has {count} tokens, more than data.max_prompt_tokens ({limit})"
        advice = (
            "so do all the others" if too_long.all() else f"data.too_long=drop leaves out all {too_long.sum()} such"
        )
        raise InputError(f"{table.where(row)}: {cause}; {advice}")
    kept = np.flatnonzero(~too_long)
    longest = np.argsort(-sizes[kept], kind="stable")[: MEASURED // 10]
    shapes = np.flatnonzero(np.isin(kept, reader.first_of_each_shape))
    if too_long.any():
        table, inputs = table.select(kept.tolist()), [inputs[row] for row in kept]
    reader.leftovers.too_long = int(too_long.sum())
    samples = np.union1d(longest, shapes).tolist()
    reading = {part: reader.layout.names.get(part) for part in ("tools", "chat_template_kwargs")}
    reading["ending"] = reader.layout.ending
    return Dataset(table, inputs, model, int(lengths[kept].max()), samples, reader.leftovers, reading)


class _PromptReader:
    def __init__(self, table: Table, config: DataConfig, renderer: Renderer) -> None:
        self.table = table
        self.config = config
        self.renderer = renderer
        self.layout = Layout(table, config, "prompt", renderer)
        unused = [name for name in self.layout.cells.unused_columns() if name != table.find("prompt")]
        self.leftovers = Leftovers(table.name, unused, self.layout.notes)
        self.first_of_each_shape: list[int] = []
        """Among the rows that are kept."""
        self._check_omissions = OmissionCheck(renderer, renderer.prompt_text)
        self._added_bytes: dict[Any, int] = {}

    def read_all(self) -> tuple[Table, list[str | Conversation], np.ndarray]:
        """The good rows with their `prompt` column, their prompts, and a bound on each one's tokens."""
        rows: list[int] = []
        inputs: list[str | Conversation] = []
        sizes = []
        for row in range(len(self.table)):
            try:
                prompt = self.layout.prompt(row)
                if inputs and type(prompt) is not type(inputs[0]):
                    raise InputError("text prompts and chat prompts cannot be mixed without data.chat")
                size = len(prompt.encode()) if isinstance(prompt, str) else self._chat_bytes(prompt, len(rows))
            except InputError as error:
                self.leftovers.note_bad_row(self.table, row, self.config.bad_rows, error)
                continue
            if size > MAX_TEXT_BYTES:
                with about_row(self.table, row):
                    check_text_size(prompt)
            rows.append(row)
            inputs.append(prompt)
            sizes.append(size + _SPECIAL_TOKENS)
        self.leftovers.check_any_left(len(rows))
        table = self.table.select(rows) if self.leftovers.bad else self.table
        others = {name: values for name, values in table.columns.items() if name != table.find("prompt")}
        prompts = list(map(self._for_rewards, rows, inputs, strict=True))
        return dataclasses.replace(table, columns=others | {"prompt": prompts}), inputs, np.array(sizes)

    def _chat_bytes(self, conversation: Conversation, place: int) -> int:
        """A bound on its tokens. A plain conversation is not rendered, since its roles say what the template adds."""
        is_plain = conversation.is_plain
        shape = tuple(message["role"] for message in conversation.messages) if is_plain else shape_of(conversation)
        if shape not in self._added_bytes or not is_plain:
            if self.config.bad_rows != "keep":
                self._check_omissions(conversation)
            if shape not in self._added_bytes:
                # Templates may trim the contents, so these are left out.
                empty = [message | {"content": "x"} for message in conversation.messages]
                self._added_bytes[shape] = len(self.renderer.prompt_text(conversation.with_messages(empty)).encode())
                self.first_of_each_shape.append(place)
        if not is_plain:
            return len(self.renderer.prompt_text(conversation).encode())
        return self._added_bytes[shape] + sum(len(message["content"].encode()) for message in conversation.messages)

    def _for_rewards(self, row: int, prompt: str | Conversation) -> str | Messages:
        """Messages that the file has in TRL's form are passed on just as they are, after any system message."""
        if isinstance(prompt, str):
            return prompt
        given = self.layout.cells.given("prompt", row)
        if not is_chat(given):
            return prompt.messages
        added = prompt.messages[: len(prompt.messages) - len(given)]
        return added + given if added else given


def is_chat(prompt: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)

    return isinstance(prompt, list) and bool(prompt) and all(map(is_message, prompt))


def _encode(
    table: Table, inputs: Sequence[str | Conversation], rows: Sequence[int], renderer: Renderer
) -> list[list[int]]:
    try:
        return renderer.encode_prompts([inputs[row] for row in rows])
    except InputError:  # One by one, to name the row.
        for row in rows:
            with about_row(table, row):
                renderer.encode_prompts([inputs[row]])
        raise

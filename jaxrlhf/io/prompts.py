"""From a table's rows to prompts, and from prompts to each step's batch."""

import dataclasses
import functools
import string
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pydantic

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.tables import Table, TableConfig, about_row, read_table
from jaxrlhf.io.text import Prompt, check_text_size
from jaxrlhf.limits import MAX_TEXT_BYTES, MEGABYTE
from jaxrlhf.models.layout import Sequences

MEASURED = 20_000
"""Tokenising every prompt of a large file would delay the start. This many of the longest are measured."""


class DataConfig(TableConfig):
    """The prompts. Reward functions get the other columns."""

    column: str = "prompt"
    """The column of text or chat messages."""
    template: str | None = None
    """Instead, text with `{column}` fields. Write a brace that is text twice."""
    chat: bool = False
    """Make a text prompt the user's message, for the model's chat template."""
    system: str | None = None
    """A system message for every prompt that has none. It implies `chat`."""
    max_prompt_tokens: int | None = pydantic.Field(None, ge=1)
    """By default, what the model's context leaves after `max_new_tokens`."""
    too_long: Literal["error", "drop"] = "error"
    """What to do about a longer prompt. It is never cut."""

    @pydantic.model_validator(mode="after")
    def _template_is_plain(self) -> Self:
        for _, field, spec, conversion in string.Formatter().parse(self.template or ""):
            if field == "" or spec or conversion:
                raise ValueError("template fields must be plain, as in {question}; write a brace that is text twice")
        return self


@dataclasses.dataclass(frozen=True)
class Dataset:
    table: Table
    """Its `prompt` column holds the finished prompts."""
    model: Pretrained
    width: int
    longest: list[int]
    """The rows with the most text."""
    dropped: int

    @property
    def prompts(self) -> list[Prompt]:
        return self.table.columns["prompt"]

    def encode_share(self, rows: Sequence[int]) -> list[list[int]]:
        """The ids of this host's share of `rows`."""
        return _encode(self.table, [rows[index] for index in hosts.own_share(len(rows))], self.model)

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
    """Of `table`, or else of the rows that `config` names. It finds every prompt that is too long."""
    table = table or read_table(config, config.column)
    prompts = make_prompts(table, config)
    others = {name: values for name, values in table.columns.items() if name != table.find("prompt")}
    table = dataclasses.replace(table, columns=others | {"prompt": prompts})
    context = model.architecture.context
    limit = min(config.max_prompt_tokens or context, context - max_new_tokens)

    sizes = _most_tokens(table, model)
    order = np.argsort(-sizes, kind="stable")
    lengths = np.zeros(len(table), int)
    measured = np.sort(order[: np.count_nonzero(sizes > limit) + MEASURED])
    suspects = np.flatnonzero(sizes > limit).tolist()
    far_longer = [row for row in suspects if model.codec.is_far_longer(prompts[row], limit)]
    lengths[far_longer] = limit + 1
    measured = np.setdiff1d(measured, far_longer).astype(int)
    lengths[measured] = hosts.concatenate(_lengths(table, measured[hosts.own_share(len(measured))], sizes, model))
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
    longest = np.argsort(-sizes[kept], kind="stable")[: MEASURED // 10].tolist()
    table = table.select(kept.tolist()) if too_long.any() else table
    return Dataset(table, model, int(lengths[kept].max()), longest, int(too_long.sum()))


def make_prompts(table: Table, config: DataConfig) -> list[Prompt]:
    prompts = table.column(config.column) if config.template is None else _fill(config.template, table)
    for row, prompt in enumerate(prompts):
        if prompt is None or prompt == "":
            raise InputError(f"{table.where(row)}: the prompt is empty")
        if not isinstance(prompt, str) and not is_chat(prompt):
            raise InputError(
                f"{table.where(row)}: `{config.column}` must be text, or a list of messages that each have text as "
                "`role` and `content`"
            )
    if config.chat or config.system is not None:
        system = [] if config.system is None else [{"role": "system", "content": config.system}]
        chats = ([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt for prompt in prompts)
        return [chat if chat[0]["role"] == "system" else system + chat for chat in chats]
    if odd := next((row for row, prompt in enumerate(prompts) if type(prompt) is not type(prompts[0])), None):
        raise InputError(f"{table.where(odd)}: text prompts and chat prompts cannot be mixed without data.chat")
    return prompts


def is_chat(prompt: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)

    return isinstance(prompt, list) and bool(prompt) and all(map(is_message, prompt))


def _fill(template: str, table: Table) -> list[Any]:
    parts = []
    for text, field, _, _ in string.Formatter().parse(template):
        parts.append([text] * len(table))
        if field is not None:
            parts.append(values := table.column(field))
            if None in values:
                raise InputError(f"{table.where(values.index(None))}: `{field}` is missing")
    return ["".join(map(str, pieces)) for pieces in zip(*parts, strict=True)]


def _most_tokens(table: Table, model: Pretrained) -> np.ndarray:
    """A bound on each prompt's tokens that needs no tokenising: its bytes, with those that its template adds."""
    added: dict[tuple[str, ...], int] = {(): 0}
    sizes = np.zeros(len(table), int)
    for row, prompt in enumerate(table.columns["prompt"]):
        roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
        try:
            size = len((prompt if isinstance(prompt, str) else "".join(x["content"] for x in prompt)).encode())
        except UnicodeEncodeError as error:
            raise InputError(f"{table.where(row)}: the prompt holds half of a surrogate pair") from error
        if roles not in added:  # Templates may trim the contents, so these are left out.
            added[roles] = len(_text(table, row, [{"role": role, "content": "x"} for role in roles], model).encode())
        if roles and any(len(message) > 2 for message in prompt):  # Such as tool calls, which templates print too.
            size = len(repr(prompt).encode())
        if size > MAX_TEXT_BYTES:
            with about_row(table, row):
                check_text_size(prompt)
        sizes[row] = size + added[roles] + 8  # For a tokenizer's own special tokens.
    return sizes


def _text(table: Table, row: int, prompt: Prompt, model: Pretrained) -> str:
    with about_row(table, row):
        return model.codec.prompt_text(prompt)


def _encode(table: Table, rows: Sequence[int], model: Pretrained) -> list[list[int]]:
    prompts = table.columns["prompt"]
    texts = [_text(table, row, prompts[row], model) for row in rows]
    encoded = model.codec.encode(texts, templated=not isinstance(prompts[0], str))
    for row, ids in zip(rows, encoded, strict=True):
        if not ids:
            raise InputError(f"{table.where(row)}: the prompt is empty")
        if max(ids) >= model.architecture.vocab_size:
            raise InputError(
                f"{table.where(row)}: the model has no embedding for {model.tokenizer.decode([max(ids)])!r}"
            )
    return encoded


def _lengths(table: Table, rows: np.ndarray, sizes: np.ndarray, model: Pretrained) -> list[int]:
    """About a megabyte is tokenised at a time, since that takes over a hundred times its size in memory."""
    batches = np.split(rows, np.flatnonzero(np.diff(np.cumsum(sizes[rows]) // MEGABYTE)) + 1)
    return [len(ids) for batch in batches for ids in _encode(table, batch.tolist(), model)]

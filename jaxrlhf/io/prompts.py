"""Reading and tokenising a file of prompts."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.text import Prompt, encode, render_chat
from jaxrlhf.models.layout import Sequences
from jaxrlhf.settings import Settings


class DataConfig(Settings):
    path: Path
    """A JSON Lines file whose `prompt` column is text or chat messages. Reward functions get its other columns."""
    max_prompt_tokens: int | None = pydantic.Field(None, ge=1)
    """A longer prompt is an error. By default, what the model's context leaves after `max_new_tokens`."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    lines: list[int]
    prompts: list[Prompt]
    columns: dict[str, list[Any]]
    """Every other column, with None where a row lacks it."""
    ids: list[list[int]]
    width: int

    def where(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}"

    def rows_for_step(self, seed: int, step: int, count: int) -> np.ndarray:
        """The rows of a step, counted from 0: a function of its arguments alone, so a resume needs no data state.

        Each epoch is a new shuffle, less the remainder that would not fill a step. A prompt appears twice in a step
        only if there are fewer prompts than `count`.
        """
        epoch, index = divmod(step, max(len(self.ids) // count, 1))
        order = np.random.default_rng([seed, epoch]).permutation(len(self.ids))
        return np.resize(order[index * count : (index + 1) * count], count)

    def batch(self, rows: np.ndarray) -> Sequences:
        return Sequences.from_lists([self.ids[row] for row in rows], self.width)

    def fingerprint(self) -> str:
        """A hash of the rows, however the file spells them."""
        return "sha256:" + hashlib.sha256(json.dumps([self.prompts, self.columns], sort_keys=True).encode()).hexdigest()


def load_prompts(config: DataConfig, model: Pretrained, max_new_tokens: int) -> Dataset:
    """Reads and checks every row. A prompt is never cut."""
    name = str(config.path)
    rows = dict(_read_rows(config.path))
    if not rows:
        raise InputError(f"{name} holds no prompts")
    chat = not isinstance(next(iter(rows.values())).get("prompt"), str)
    texts = []
    for line, row in rows.items():
        try:
            texts.append(_prompt_text(row, chat, model.tokenizer))
        except InputError as error:
            raise InputError(f"{name}, line {line}: {error}") from error
    ids = encode(model.tokenizer, texts, templated=chat)
    for line, row_ids in zip(rows, ids, strict=True):
        if problem := _problem_with(row_ids, config, model, max_new_tokens):
            raise InputError(f"{name}, line {line}: {problem}")
    names = dict.fromkeys(column for row in rows.values() for column in row)
    columns: dict[str, list[Any]] = {column: [row.get(column) for row in rows.values()] for column in names}
    return Dataset(name, list(rows), columns.pop("prompt"), columns, ids, max(map(len, ids)))


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the prompts in {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8"
        ) from error
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            row = json.loads(content)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {line}: not one JSON object ({error.msg}, column {error.colno})") from error
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {line}: expected an object such as {{"prompt": "..."}}')
        yield line, row


def _prompt_text(row: dict[str, Any], chat: bool, tokenizer: Any) -> str:
    if "prompt" not in row:
        raise InputError(f"there is no `prompt` column, only {list(row)}")
    prompt = row["prompt"]
    if not isinstance(prompt, str) and not _is_chat(prompt):
        raise InputError("`prompt` must be text, or a list of messages that each have text as `role` and `content`")
    if isinstance(prompt, str) == chat:
        raise InputError("text prompts and chat prompts cannot be mixed in one file")
    if not isinstance(prompt, str):
        continuing = prompt[-1]["role"] == "assistant"
        prompt = render_chat(tokenizer, prompt, add_generation_prompt=not continuing, continue_final_message=continuing)
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError("the prompt holds half of a surrogate pair, as a cut-off emoji leaves") from error
    return prompt


def _is_chat(prompt: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    return isinstance(prompt, list) and bool(prompt) and all(map(is_message, prompt))


def _problem_with(ids: list[int], config: DataConfig, model: Pretrained, max_new_tokens: int) -> str | None:
    context, limit = model.architecture.context, config.max_prompt_tokens
    if not ids:
        return "the prompt is empty"
    if limit and len(ids) > limit:
        return f"the prompt has {len(ids)} tokens, more than data.max_prompt_tokens ({limit})"
    if len(ids) + max_new_tokens > context:
        return (
            f"the prompt's {len(ids)} tokens and sampling.max_new_tokens ({max_new_tokens}) exceed the model's "
            f"context of {context}"
        )
    if max(ids) >= model.architecture.vocab_size:
        return f"the model has no embedding for the prompt's token {model.tokenizer.decode([max(ids)])!r}"
    return None

"""Demonstrations and preference pairs, in the layouts that TRL reads."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import pydantic

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.prompts import is_chat
from jaxrlhf.io.tables import Table, TableConfig
from jaxrlhf.io.text import Messages, Prompt, shared_length

TEXT_COLUMNS = ("prompt", "completion", "messages", "text", "chosen", "rejected")

Text = tuple[list[int], list[bool]]
"""Token ids, and whether each is trained on."""


class ExampleConfig(TableConfig):
    """Demonstrations for `sft`, or preference pairs for `reward`."""

    max_tokens: int | None = pydantic.Field(None, ge=2)
    """The most tokens in a text. By default, the model's context."""
    too_long: Literal["error", "drop"] = "error"
    """What to do about a longer one. It is never cut."""


def demonstration_reader(table: Table, model: Pretrained) -> Callable[[int], list[Text]]:
    """From a row to its texts: `messages`, `prompt` and `completion`, or `text`."""
    if table.find("completion") and table.find("prompt"):
        prompts, completions = table.column("prompt"), table.column("completion")
        return lambda row: _completed(model, prompts[row], completions[row])
    if table.find("messages"):
        return lambda row: list(_conversation(model, _chat(table.column("messages")[row], "messages"), 0))
    if table.find("text"):
        return lambda row: _completed(model, "", table.column("text")[row])
    raise InputError(
        f"{table.name} needs `messages`, `prompt` and `completion`, or `text`; it has {list(table.columns)}"
    )


def _completed(model: Pretrained, prompt: Any, completion: Any) -> list[Text]:
    if not isinstance(prompt, str) or not isinstance(completion, str):
        return list(_conversation(model, _chat(prompt, "prompt") + _chat(completion, "completion"), len(prompt)))
    if not completion:
        raise InputError("there is no text to learn")
    ids, trained = _encode(model, prompt + completion, [(len(prompt), len(prompt + completion))], templated=False)
    stops = model.architecture.stop_ids
    if not stops or (ids and ids[-1] in stops):
        return [(ids, [*trained[:-1], True])]
    stop = model.tokenizer.eos_token_id if model.tokenizer.eos_token_id in stops else stops[0]
    return [([*ids, stop], [*trained, True])]


def _chat(value: Any, column: str) -> Messages:
    if not is_chat(value):
        raise InputError(f"`{column}` must be a list of messages that each have text as `role` and `content`")
    return value


def _conversation(model: Pretrained, messages: Messages, first: int) -> Iterator[Text]:
    """Trains on the assistant's turns from message `first` on, each with the token that ends it.

    That is one text, unless the template rewrites earlier turns; then each turn is trained in its own context.
    """
    turns = []
    for index in range(max(first, 1), len(messages)):
        if messages[index]["role"] == "assistant":
            opened, closed = (
                model.codec.render(messages[:index], add_generation_prompt=True),
                model.codec.render(messages[: index + 1]),
            )
            turns.append((closed.rstrip(), shared_length(opened, closed)))
    if not turns:
        raise InputError("there is no reply from the assistant to learn")
    whole = turns[-1][0]
    for text, start in turns:
        if not whole.startswith(text):
            yield _encode(model, text, [(start, len(text))], templated=True)
    yield _encode(model, whole, [(start, len(text)) for text, start in turns if whole.startswith(text)], templated=True)


def _encode(model: Pretrained, text: str, spans: list[tuple[int, int]], *, templated: bool) -> Text:
    """The text is tokenised whole, as the model would meet it; a token is trained on if it reaches into a span."""
    encoded = model.tokenizer(text, add_special_tokens=not templated, return_offsets_mapping=True, verbose=False)
    trained = [any(end > first and begin < last for first, last in spans) for begin, end in encoded["offset_mapping"]]
    return encoded["input_ids"], trained


def preference_reader(table: Table) -> Callable[[int], list[tuple[Prompt, str]]]:
    """From a row to the prompt and reply of its `chosen` and its `rejected`, with or without a `prompt`."""
    sides = [table.column("chosen"), table.column("rejected")]
    prompts = table.column("prompt") if table.find("prompt") else [None] * len(table)

    def split(prompt: Any, side: Any) -> tuple[Prompt, str]:
        if isinstance(side, str):
            return _chat(prompt, "prompt") if isinstance(prompt, list) else prompt or "", side
        messages = _chat(side, "chosen` and `rejected")
        if prompt and messages[0]["role"] == "assistant":
            messages = [
                *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else _chat(prompt, "prompt")),
                *messages,
            ]
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise InputError("`chosen` and `rejected` must each end with the assistant's reply to a prompt")
        return messages[:-1], messages[-1]["content"]

    return lambda row: list(itertools.starmap(split, ((prompts[row], side[row]) for side in sides)))

"""Between text or chat messages and token ids."""

from collections.abc import Sequence
from typing import Any

import jinja2

from jaxrlhf.errors import InputError, first_line

Messages = list[dict[str, Any]]
Prompt = str | Messages


def render_chat(tokenizer: Any, messages: Messages, **options: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError("the prompt is chat messages, but the model has no chat template")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template refuses the messages: {first_line(error)}") from error


def encode(tokenizer: Any, texts: Sequence[str], *, templated: bool) -> list[list[int]]:
    """A chat template writes its own special tokens, so only raw text gets the tokenizer's. Nothing is cut."""
    options = {"add_special_tokens": not templated, "return_attention_mask": False, "verbose": False}
    return tokenizer(list(texts), truncation=False, padding=False, **options)["input_ids"]


def decode_continuation(tokenizer: Any, context: list[int], ids: list[int]) -> str:
    """The text that `ids` add after `context`, without special tokens.

    Decoded alone, a SentencePiece continuation would lose its leading space.
    """
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    tail = context[-8:]
    before, whole = tokenizer.decode(tail, **options), tokenizer.decode(tail + ids, **options)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids, **options)

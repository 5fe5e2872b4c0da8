"""The one renderer of conversations: for prompts, demonstrations, preference pairs and a reward model's input."""

import contextlib
import functools
import inspect
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrlhf.errors import InputError
from jaxrlhf.io.controls import ControlTokens
from jaxrlhf.io.conversations import Conversation, Message, as_conversation
from jaxrlhf.io.text import Codec, check_text_size
from jaxrlhf.models.architecture import Architecture

STAND_IN = "STANDINTEXT"
"""Content that no template changes, to find where a template puts some."""
_AUTHORS = ("system", "developer", "assistant")
"""These messages are the dataset author's own, and may hold special tokens that have nothing to do with turns."""


class _Dialect(NamedTuple):
    """The form in which a template takes messages."""

    content_in_parts: bool = False
    """Templates of multimodal models may read only a list of parts."""
    arguments_as_text: bool = False
    """DeepSeek's join a tool call's arguments to a string."""
    without_content: tuple[str | None, ...] = ("", None)
    """What it takes as the content of a message that only calls tools. None is no `content` at all."""


class Renderer:
    """Applies a model's chat template. The texts that it gives have marks, which `controls.py` explains."""

    def __init__(self, codec: Codec, architecture: Architecture) -> None:
        self.codec = codec
        self.architecture = architecture
        self.controls = ControlTokens(codec, architecture)

    def render(self, conversation: Conversation, **options: bool) -> str:
        """The conversation as transformers renders it. `options` are those of `apply_chat_template`."""
        return self._render(conversation, self._dialect, **options)

    def prompt_text(self, conversation: Conversation) -> str:
        """It ends with the assistant's turn open: a new one, or the last message if that is the assistant's."""
        continuing = conversation.messages[-1]["role"] == "assistant"
        return self.render(conversation, add_generation_prompt=not continuing, continue_final_message=continuing)

    def encode_prompts(self, prompts: Sequence[str | Conversation]) -> list[list[int]]:
        """The ids after which the model answers each prompt. A text is raw, and may hold special tokens."""
        for prompt in prompts:
            check_text_size(prompt)
        texts = iter(self.codec.encode([x for x in prompts if isinstance(x, str)], templated=False))
        chats = iter(self.controls.encode_marked([self.prompt_text(x) for x in prompts if not isinstance(x, str)]))
        return [self.checked(next(texts if isinstance(prompt, str) else chats)) for prompt in prompts]

    def checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError("the prompt is empty")
        if max(ids) >= self.architecture.vocab_size:
            raise InputError(f"the model has no embedding for {self.codec.tokenizer.decode([max(ids)])!r}")
        return ids

    def _render(self, conversation: Conversation, dialect: _Dialect, **options: bool) -> str:
        variables: dict[str, Any] = self.controls.mark(dict(conversation.arguments or {}))
        if variables and (reserved := variables.keys() & self._reserved_names):
            raise InputError(f"a row cannot set the template's argument {min(reserved)!r}")
        if conversation.tools:
            variables["tools"] = self.controls.mark(conversation.tools, turns_only=True)
        messages = [self._prepare(message, dialect) for message in conversation.messages]
        return self.codec.render(messages, **variables | options)

    def _prepare(self, message: Message, dialect: _Dialect) -> Message:
        turns_only = message["role"] in _AUTHORS
        message = {key: self.controls.mark(value, turns_only=turns_only) for key, value in message.items()}
        message.pop("weight", None)
        calls = message.get("tool_calls")
        if calls and not message.get("content") and message.get("content") not in dialect.without_content:
            message["content"] = dialect.without_content[0]
        if calls and dialect.arguments_as_text:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in calls]
        if dialect.content_in_parts:
            message["content"] = [{"type": "text", "text": message.get("content") or ""}]
        return message

    @functools.cached_property
    def _reserved_names(self) -> set[str]:
        """These would reach `apply_chat_template` itself, or replace what it gives the template."""
        tokenizer = self.codec.tokenizer
        own = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"tools", "documents"}
        return own | {"messages", "conversations", *tokenizer.special_tokens_map}

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        """Found by trying each form on a small conversation."""

        def shows(conversation: Conversation, dialect: _Dialect) -> bool:
            with contextlib.suppress(InputError):
                return STAND_IN in self._render(conversation, dialect)
            return False

        question = as_conversation(STAND_IN)
        in_parts = not shows(question, _Dialect()) and shows(question, _Dialect(content_in_parts=True))
        function = {"name": "f", "arguments": {"x": STAND_IN}}
        call = {"role": "assistant", "tool_calls": [{"id": "123456789", "type": "function", "function": function}]}
        calling = Conversation([{"role": "user", "content": "x"}, call])
        for as_text in (False, True):
            if working := tuple(x for x in ("", None) if shows(calling, _Dialect(in_parts, as_text, (x,)))):
                return _Dialect(in_parts, as_text, working)
        return _Dialect(in_parts, without_content=("",))


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

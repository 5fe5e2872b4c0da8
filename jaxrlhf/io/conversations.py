"""The one type of conversation, and reading messages into it from the forms that datasets use."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

import pydantic_core

from jaxrlhf.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

USUAL_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_ROLES = {
    **{role: role for role in USUAL_ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
"""ShareGPT's and OpenAI's older names for the roles. A role that is not here goes to the template as it is."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
"""As OpenAI, Llama and LangChain name those of a tool call."""
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclasses.dataclass(frozen=True, slots=True)
class Conversation:
    """Messages, with all else that a chat template is given for them.

    Every message has a `role`. It has text as its `content`, unless it only calls tools. An assistant's message may
    also have `reasoning_content`, `tool_calls` whose arguments are objects, and a `weight` of 0 if it is not to be
    learnt.
    """

    messages: Messages
    tools: list[dict[str, Any]] | None = None
    """The JSON schemas of the tools that the assistant may call."""
    arguments: Mapping[str, Any] | None = None
    """Variables for the template, such as `enable_thinking`."""

    def with_messages(self, messages: Messages) -> Self:
        return type(self)(messages, self.tools, self.arguments)

    def with_reply(self, text: str) -> Self:
        """Adds the assistant's `text`. If the last message is the assistant's, the text continues it."""
        *earlier, last = self.messages
        if last["role"] == "assistant":
            return self.with_messages([*earlier, last | {"content": last.get("content", "") + text}])
        return self.with_messages([*self.messages, {"role": "assistant", "content": text}])

    def with_default_system(self, text: str | None) -> Self:
        """Puts `text` first as the system message, unless there is one."""
        if text is None or self.messages[0]["role"] == "system":
            return self
        return self.with_messages([{"role": "system", "content": text}, *self.messages])

    @property
    def is_plain(self) -> bool:
        """Whether it is only roles and their texts."""
        if self.tools or self.arguments:
            return False
        return all(len(message) == 2 and "content" in message for message in self.messages)

    def as_text(self) -> str:
        """The contents as paragraphs, for a model with no chat template."""
        return "\n\n".join(message.get("content", "") for message in self.messages)


def as_conversation(prompt: str | Conversation) -> Conversation:
    """A text becomes the user's message."""
    return Conversation([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def read_prompts(prompts: Any) -> list[str | Conversation]:
    """The prompts that a caller of the Python API gives: each a text, or a list of messages."""
    if isinstance(prompts, str | dict) or not len(prompts) or not all(prompts):
        raise InputError("give a list of one or more prompts, none of them empty")
    if any(isinstance(prompt, dict) for prompt in prompts):
        raise InputError("give a list of prompts; one chat is a list of messages, so write it as [messages]")
    try:
        return [prompt if isinstance(prompt, str) else Conversation(read_messages(prompt)) for prompt in prompts]
    except InputError as error:
        raise InputError(f"a prompt {error}") from error


def read_messages(value: Any) -> Messages:
    """Messages in OpenAI's or ShareGPT's form, as a `Conversation` holds them."""
    if not isinstance(value, list) or not value:
        raise InputError("must be text, or a list of messages")
    messages = []
    for number, given in enumerate(value, 1):
        try:
            messages.append(_read_message(from_json(given)))
        except InputError as error:
            raise InputError(f"has a message, number {number}, that {error}") from error
    return messages


def _read_message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise InputError("is not an object with a `role` and a `content`")
    if len(given) == 2 and isinstance(given.get("content"), str) and given.get("role") in ("user", "assistant"):
        return given  # Most messages are such, and a large file is then not held twice.
    message = {key: value for key, value in given.items() if value is not None}
    name = message.pop("role", None) or message.pop("from", None)
    if not isinstance(name, str):
        raise InputError("has no `role`")
    role = _ROLES.get(name.strip().lower(), name)
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":  # ShareGPT holds the call as the message's text.
        calls, content = content, None
    reasonings = [message.pop(key) for key in _REASONING_KEYS if key in message]
    if content is None and not calls:
        content = message.pop("refusal", None)

    read: Message = {"role": role}
    if content is not None:
        read["content"], in_parts = _read_content(content, role)
        reasonings.append(in_parts)
    elif not calls:
        raise InputError("has no `content`")
    if reasoning := next(filter(None, reasonings), None):
        if not isinstance(reasoning, str):
            raise InputError("has reasoning that is not text")
        read["reasoning_content"] = reasoning
    if calls:
        read["tool_calls"] = [_read_call(call) for call in _as_list(calls)]
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"has the weight {message['weight']!r}, and a weight must be 0 or 1")
    return read | message


def _read_content(content: Any, role: str) -> tuple[str, str]:
    """The text, and any reasoning that is among its parts."""
    if isinstance(content, str):
        return content, ""
    in_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and not (in_parts and content and content[0]["type"] in (*_TEXT_PARTS, "image", "image_url")):
        return json.dumps(content, ensure_ascii=False, default=str), ""  # A tool may return any value.
    if not in_parts:
        raise InputError("has a `content` that is neither text nor a list of parts")
    text, reasoning = "", ""
    for part in content:
        if part["type"] in _TEXT_PARTS and isinstance(part.get("text"), str):
            text += part["text"]
        elif part["type"] in _REASONING_KEYS and isinstance(own := part.get(part["type"]) or part.get("text"), str):
            reasoning += own
        else:
            raise InputError(f"has a part of type {part['type']!r} with no text, and only text can be read")
    return text, reasoning


def _read_call(given: Any) -> dict[str, Any]:
    """OpenAI's API writes the arguments as JSON text, and chat templates take them as an object."""
    call = _wrapped(given)
    if call is None:
        raise InputError("has a tool call that names no function")
    function = dict(call["function"])
    spellings = [function.pop(key, None) for key in _ARGUMENT_KEYS]
    arguments = from_json(next(filter(None, spellings), {}))
    if not isinstance(arguments, dict):
        raise InputError(f"calls {function['name']!r} with arguments that are not a JSON object")
    if not arguments and (others := [key for key, value in function.items() if isinstance(value, dict) and value]):
        raise InputError(f"calls {function['name']!r} with `{others[0]}`, and a call's arguments must be `arguments`")
    return call | {"type": "function", "function": function | {"arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas, from a list or from JSON text."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools = [_wrapped(tool) for tool in _as_list(value)]
    if None in tools:
        raise InputError("must be a list of JSON schemas that each name a function")
    return list(filter(None, tools)) or None


def _wrapped(given: Any) -> dict[str, Any] | None:
    """A tool, or a call to one, as {"type": "function", "function": {"name": ...}}. None if it is neither."""
    given = from_json(given)
    if not isinstance(given, dict):
        return None
    outer = {key: value for key, value in given.items() if value is not None}
    if "function" not in outer:
        function = {key: outer.pop(key) for key in list(outer) if key not in ("id", "type")}
        outer["function"] = function
    if not isinstance(outer["function"], dict) or not isinstance(outer["function"].get("name"), str):
        return None
    return outer if "type" in outer else {"type": "function"} | outer


def _as_list(value: Any) -> list[Any]:
    value = from_json(value)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def from_json(value: Any) -> Any:
    """What a text holds as JSON. Any other value, and any other text, stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return pydantic_core.from_json(value)
    except ValueError:
        return value

"""Finding the parts of a conversation that a chat template leaves out without a word.

Many templates pass over tools, tool calls or a role that they do not know. To see it, each part is replaced with a text
that names it, and that text is looked for in the rendering. Conversations of one shape are all checked by the first.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxrlhf.errors import InputError
from jaxrlhf.io.conversations import Conversation, Message, is_trained
from jaxrlhf.io.reasoning import THINK, split_message
from jaxrlhf.io.rendering import STAND_IN, Renderer

_TOOL = f"{STAND_IN}tool"


class _MessageShape(NamedTuple):
    role: str
    has_content: bool
    calls: int
    reasoning: str | None
    """The key that holds it."""
    trained: bool
    has_calls_as_text: bool
    """As `function_calls`, which only OLMo's templates read."""


class Shape(NamedTuple):
    messages: tuple[_MessageShape, ...]
    has_tools: bool
    arguments: tuple[tuple[str, Any], ...]
    """Each with its value, if that is a switch."""


def shape_of(conversation: Conversation) -> Shape:
    arguments = (conversation.arguments or {}).items()
    return Shape(
        tuple(map(_message_shape, conversation.messages)),
        bool(conversation.tools),
        tuple((name, value if isinstance(value, bool) else None) for name, value in arguments),
    )


def _message_shape(message: Message) -> _MessageShape:
    content = message.get("content", "")
    reasoning = "reasoning_content" if "reasoning_content" in message else None
    if not reasoning and message["role"] == "assistant" and split_message(message, THINK).reasoning:
        reasoning = "content"
    calls = len(message.get("tool_calls", ()))
    has_calls_as_text = bool(message.get("function_calls"))
    return _MessageShape(message["role"], bool(content), calls, reasoning, is_trained(message), has_calls_as_text)


class OmissionCheck:
    """Call it with a conversation to raise an error if `show` would leave a part of it out.

    Templates drop the reasoning of earlier turns on purpose, and with it what such a turn said beside a tool call. So
    those must be shown only for the turns that are `judged`: "trained" ones, the "last" one, or none.
    """

    def __init__(self, renderer: Renderer, show: Callable[[Conversation], str], judged: str | None = None) -> None:
        self.renderer = renderer
        self.show = show
        self.judged = judged
        self._problems: dict[Shape, str | None] = {}

    def __call__(self, conversation: Conversation) -> None:
        shape = shape_of(conversation)
        if shape not in self._problems:
            self._problems[shape] = next(self._find(conversation, shape), None)
        if problem := self._problems[shape]:
            raise InputError(problem)

    def _find(self, conversation: Conversation, shape: Shape) -> Iterator[str]:
        wanted: dict[str, str] = {_TOOL: "the tools"} if shape.has_tools else {}
        messages = []
        for index, (message, own) in enumerate(zip(conversation.messages, shape.messages, strict=True)):
            is_last = index == len(shape.messages) - 1
            judged = (self.judged == "trained" and own.trained and index > 0) or (self.judged == "last" and is_last)
            messages.append(_stand_in(message, own, index + 1, judged, wanted))
        tools = [_stand_in_tool()] if shape.has_tools else None
        text = self.show(Conversation(messages, tools, conversation.arguments))
        for name, _ in shape.arguments:
            if not re.search(rf"\b{re.escape(name)}\b", self.renderer.codec.template(tools)):
                yield f"the chat template has no argument {name!r}"
        for stand_in, description in wanted.items():
            if stand_in not in text:
                yield f"the chat template leaves out {description}"


def _stand_in(message: Message, shape: _MessageShape, number: int, judged: bool, wanted: dict[str, str]) -> Message:
    """`message` with each part replaced. Those that must be shown are added to `wanted`, with a description."""

    def part(kind: str, needed: bool, suffix: int = 0) -> str:
        text = f"{STAND_IN}{number}{kind.replace(' ', '')}{suffix}x"
        if needed:
            wanted[text] = f"the {kind} of message {number}, whose role is {shape.role!r}"
        return text

    message = dict(message)
    if shape.has_content:
        message["content"] = part("content", judged or not shape.calls)
    if shape.reasoning == "content":
        message["content"] = THINK.opening + part("reasoning", judged) + THINK.closing + message["content"]
    elif shape.reasoning:
        message["reasoning_content"] = part("reasoning", judged)
    if shape.has_calls_as_text:
        message["function_calls"] = part("function calls", True)
    if shape.calls:
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"x": part("tool call", True, index)}}}
            for index, call in enumerate(message["tool_calls"])
        ]
    return message


@functools.cache
def _stand_in_tool() -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": _TOOL, "description": "x", "parameters": parameters}}

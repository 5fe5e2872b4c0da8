"""The tags around a model's reasoning, which chat templates open, close and drop each in their own way."""

import re
from typing import NamedTuple

from jaxrlhf.io.conversations import Message


class Tags(NamedTuple):
    opening: str
    closing: str
    before_answer: str = ""
    """What follows the closing tag where the tags have lines of their own."""

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """A prompt up to the tags with which it begins the reply, and those."""
        header = prompt
        while tag := next((tag for tag in self[:2] if header.rstrip().endswith(tag)), None):
            header = header.rstrip().removesuffix(tag)
        return header, prompt[len(header) :]

    def are_out_of_place(self, content: str) -> bool:
        """Whether `content` has reasoning other than one block at its start."""
        rest = content.lstrip().removeprefix(self.opening)
        return self.closing in rest and (self.opening in rest or rest.count(self.closing) > 1)

    def without_empty_reasoning(self, reply: str) -> str:
        return re.sub(rf"\A(\s*({re.escape(self.opening)}|{re.escape(self.closing)})\s*)+", "", reply)


THINK = Tags("<think>", "</think>", "\n\n")
_KNOWN = (THINK, Tags("[THINK]", "[/THINK]"), Tags("<|channel>thought", "<channel|>"))


def tags_of(template: str) -> Tags | None:
    """None for a template that knows no reasoning, or gives it a message of its own."""
    return next((tags for tags in _KNOWN if tags.opening in template or tags.closing in template), None)


class Parts(NamedTuple):
    reasoning: str
    answer: Message
    """The message without its reasoning."""
    as_written: str | None
    """If the reasoning is inside the content: all that follows its opening tag, up to the answer."""


def split_message(message: Message, tags: Tags | None) -> Parts:
    """The reasoning is a field of the message or, for a template that knows such `tags`, the start of its content."""
    answer = {key: value for key, value in message.items() if key != "reasoning_content"}
    content = message.get("content", "")
    if "reasoning_content" in message or tags is None or tags.closing not in content:
        return Parts(message.get("reasoning_content", "").strip(), answer, None)
    inside = content.lstrip().removeprefix(tags.opening)
    reasoning, _, rest = inside.partition(tags.closing)
    return Parts(reasoning.strip(), answer | {"content": rest.lstrip()}, inside.removesuffix(rest.lstrip()))

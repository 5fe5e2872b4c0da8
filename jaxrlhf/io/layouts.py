"""The one place where a row, in any of the usual layouts, becomes a prompt, a demonstration or a preference pair."""

import collections
import re

from jaxrlhf.errors import InputError
from jaxrlhf.io.cells import Cells
from jaxrlhf.io.columns import Kind, RowConfig, find_columns, has_chat_columns
from jaxrlhf.io.conversations import (
    USUAL_ROLES,
    Conversation,
    Messages,
    as_conversation,
    is_trained,
    read_messages,
)
from jaxrlhf.io.rendering import Renderer
from jaxrlhf.io.tables import Table
from jaxrlhf.io.text import texts_in

_PARTS_OF_CHAT = ("system", "history", "tools", "chat_template_kwargs")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)


class Layout:
    """Reads the rows of one table. Errors do not name the row: the caller does."""

    def __init__(self, table: Table, config: RowConfig, kind: Kind, renderer: Renderer) -> None:
        self.config = config
        self.renderer = renderer
        self.names = find_columns(table, config, kind)
        self.cells = Cells(table, config, self.names)
        self.notes: collections.Counter[str] = collections.Counter()
        """What was done with how many of the rows read so far, where a user may not expect it."""
        self.has_chats = False
        """Whether any demonstration or pair read so far is a conversation, or a pair that a template has made."""
        self._has_template = bool(renderer.codec.tokenizer.chat_template)
        # `prompt` is the start of a text, as in TRL. A column that was found under another name holds a request.
        self._is_request = self.names.get("prompt", "prompt") not in ("prompt", "", config.column)
        self._implies_chat = self._is_request or not self.names.keys().isdisjoint(_PARTS_OF_CHAT)
        beside_chats = kind == "prompt" and config.detect and has_chat_columns(table)
        holds_chats = beside_chats or "chosen" in self.names or "messages" in self.names
        by_default = self._has_template and (self._implies_chat or holds_chats)
        self._is_chat_by_setting = bool(config.chat) or config.system is not None
        self._chat = config.system is not None or (by_default if config.chat is None else config.chat)

    @property
    def ending(self) -> str:
        """What follows the text of each prompt. It is a blank line if a request is read with no chat template."""
        return "\n\n" if self._is_request and not self._chat else ""

    def prompt(self, row: int) -> str | Conversation:
        """Of a row that also holds a reply to it, all that comes before that reply."""
        self._check_characters(row)
        prompt = self._context(row)
        if prompt is None:
            prompt = self._transcript(self.cells.read("chosen", row))
            if isinstance(prompt, str):
                raise InputError("there is no prompt, and `chosen` is a text with no turns to take one from")
            prompt = self._before_reply(prompt)
        return self._complete(prompt, row)

    def demonstration(self, row: int) -> Conversation | tuple[str, str]:
        """A conversation, or raw text as a prompt and a completion."""
        self._check_characters(row)
        if "text" in self.names:
            return self._without_context(self.cells.text("text", row), row)
        if "completion" not in self.names:
            conversation = self._conversation(self._messages(row), row)
        else:
            completion = self.cells.read("completion", row)
            prompt = self._context(row, may_be_empty=True) or ""
            if isinstance(completion, str) and not completion.strip():
                raise InputError(f"`{self.names['completion']}` is empty, so there is no text to learn")
            joined = self._join(prompt, completion, row, as_context=True)
            if isinstance(joined, tuple):
                if joined[0] and self._has_template and not self.renderer.controls.has_turns(joined[0]):
                    self.notes["read as raw text; with data.chat=true they would go through the chat template"] += 1
                return joined
            conversation = joined
        messages = self._up_to_last_reply(conversation.messages)
        self.has_chats = True
        return conversation.with_messages(messages)

    def pair(self, row: int) -> list[str | Conversation]:
        """The chosen and the rejected side, each with its prompt: whole conversations, or whole raw texts."""
        self._check_characters(row)
        prompt = self._context(row, may_be_empty=True) or ""
        replies = self._without_prompt(prompt, [self.cells.read(side, row) for side in ("chosen", "rejected")])
        sides = []
        for part, reply in zip(("chosen", "rejected"), replies, strict=True):
            reply = reply if prompt else self._transcript(reply)
            if not isinstance(reply, str) and reply[-1]["role"] != "assistant":
                raise InputError("`chosen` and `rejected` must each end with the assistant's reply to a prompt")
            last = {"content": reply} if isinstance(reply, str) else reply[-1]
            if not last.get("content", "").strip() and "tool_calls" not in last:
                self._doubt(f"the reply in `{self.names[part]}` is empty")
            if not prompt and isinstance(reply, str) and "prompt" in self.names and self._chat:
                self._doubt("the prompt is empty")
            side = self._join(prompt, reply, row, as_context=False)
            sides.append("".join(side) if isinstance(side, tuple) else side)
        if sides[0] == sides[1]:
            self._doubt("`chosen` and `rejected` are the same")
        if not isinstance(sides[0], str) or self.renderer.controls.has_turns(sides[0]):
            self.has_chats = True
        elif self._has_template:
            self.notes["read as raw text, without the chat template"] += 1
        return sides

    def _doubt(self, problem: str) -> None:
        """The row can be read, but it cannot be right."""
        if self.config.bad_rows != "keep":
            raise InputError(problem)

    def _check_characters(self, row: int) -> None:
        for text in texts_in(self.cells.of_row(row)):
            if "\0" in text:
                self._doubt("it holds NUL characters, as a damaged file or one in UTF-16 does")
            if not text.isascii() and re.search("[\ud800-\udfff]", text):
                raise InputError("it holds half of a surrogate pair")

    def _up_to_last_reply(self, messages: Messages) -> Messages:
        """It also checks that the replies can be learnt."""
        trained = [index for index, message in enumerate(messages) if index and is_trained(message)]
        if not trained:
            raise InputError("there is no reply from the assistant to learn")
        for index in trained:
            if not messages[index].get("content", "").strip() and "tool_calls" not in messages[index]:
                self._doubt(f"message {index + 1} is an empty reply")
        if messages[trained[-1] + 1 :]:
            self.notes["with messages after the last trained reply, which teach nothing"] += 1
        return messages[: trained[-1] + 1]

    def _messages(self, row: int) -> Messages:
        messages = self._transcript(self.cells.read("messages", row))
        if isinstance(messages, str):
            raise InputError(f"`{self.names['messages']}` must be a list of messages")
        return messages

    def _context(self, row: int, *, may_be_empty: bool = False) -> str | Messages | None:
        """What the row holds before the reply. None if the layout has no column for it."""
        if "messages" in self.names:
            return self._before_reply(self._messages(row))
        if "prompt" not in self.names:
            return None
        if self.config.template is not None:
            prompt: str | Messages = self.cells.fill(self.config.template, row)
        else:
            prompt = "" if self.cells.given("prompt", row) is None else self.cells.read("prompt", row)
        if not isinstance(prompt, str):
            return prompt
        if "input" in self.names and (extra := self.cells.optional_text("input", row)) != prompt:
            prompt = "\n\n".join(filter(None, [prompt, extra]))
        if not prompt and not (may_be_empty and not self._is_request):
            raise InputError("the prompt is empty")
        return prompt

    def _before_reply(self, messages: Messages) -> Messages:
        if messages[-1]["role"] != "assistant":
            return messages
        others = [index for index, message in enumerate(messages) if message["role"] != "assistant"]
        if not others:
            raise InputError("there is no message before the assistant's reply")
        self.notes["whose last reply is left out of the prompt"] += 1
        return messages[: others[-1] + 1]

    def _transcript(self, value: str | Messages) -> str | Messages:
        """hh-rlhf's "Human: ... Assistant: ..." as messages, for a chat model. Anything else stays as it is."""
        if not (isinstance(value, str) and self.config.detect and self._chat and _TRANSCRIPT.match(value)):
            return value
        _, *pieces = _SPEAKER.split(value)
        turns = zip(pieces[::2], pieces[1::2], strict=True)
        return read_messages([{"role": speaker, "content": text.strip()} for speaker, text in turns])

    def _without_prompt(self, prompt: str | Messages, replies: list[str | Messages]) -> list[str | Messages]:
        """Texts that both repeat their prompt, up to the end of a word, lose it."""
        if not (self.config.detect and prompt and isinstance(prompt, str)):
            return replies
        for reply in replies:
            if not (isinstance(reply, str) and reply.startswith(prompt) and reply != prompt):
                return replies
            seam = prompt[-1] + reply[len(prompt)]
            if seam.isascii() and seam.isalnum():
                return replies
        return [reply[len(prompt) :] for reply in replies]

    def _join(
        self, prompt: str | Messages, reply: str | Messages, row: int, *, as_context: bool
    ) -> Conversation | tuple[str, str]:
        """The prompt and then the reply. `as_context` keeps the prompt's own replies from being trained."""
        if isinstance(reply, str):
            # Texts with no prompt are whole texts. Only a pair that is taken just as it is written has an empty turn.
            if not prompt and (as_context or self.config.detect or not self._chat):
                return self._without_context(reply, row)
            whole = self._complete(prompt, row)
            if isinstance(whole, str):
                return whole, reply
            if as_context and whole.messages[-1]["role"] == "assistant":
                raise InputError("the prompt ends with the assistant's message, so the completion must be messages")
            whole = whole.with_messages(_untrained(whole.messages)) if as_context else whole
            return whole.with_reply(reply.strip() if self._transcript(prompt) is not prompt else reply)
        earlier, reply = self._without_repeat(self._prompt_messages(prompt, reply), reply)
        messages = (_untrained(earlier) if as_context else earlier) + reply
        if len(messages) < 2:
            raise InputError("there is no message before the assistant's reply")
        return self._conversation(messages, row)

    def _without_context(self, text: str, row: int) -> tuple[str, str]:
        """A raw text that is all of its row."""
        if self.config.system is not None or self.cells.system(row) or self.cells.tools(row):
            self._doubt("it has a system message or tools, and no prompt for them to go with")
        return "", text

    def _without_repeat(self, prompt: Messages, reply: Messages) -> tuple[Messages, Messages]:
        """The reply's messages may begin with the prompt's, and either may lack the other's system message."""
        prompt_system, turns = _split_system(prompt)
        reply_system, rest = _split_system(reply)
        if rest[: len(turns)] != turns or not prompt:
            return prompt, reply
        if prompt_system and reply_system and prompt_system != reply_system:
            self._doubt("its prompt and its reply begin with different system messages")
        return (prompt_system or reply_system) + turns, rest[len(turns) :]

    def _prompt_messages(self, prompt: str | Messages, reply: Messages) -> Messages:
        """The prompt as messages. A text is left out if the reply's messages begin with their own copy of it."""
        if not isinstance(prompt, str):
            return prompt
        if reply[0]["role"] == "assistant":
            return as_conversation(prompt).messages if prompt else []
        if not any(prompt.strip() in message.get("content", "") for message in reply[:-1]):
            self._doubt(f"the text of `{self.names['prompt']}` is in none of the messages, so it would be left out")
        return []

    def _complete(self, prompt: str | Messages, row: int) -> str | Conversation:
        """A prompt with the row's system message, history, tools and template arguments."""
        if not isinstance(prompt, str):
            return self._conversation(prompt, row)
        if not (self._is_chat_by_setting or self._is_request) and self._is_templated(prompt):
            if self.cells.system(row) not in prompt:
                self._doubt(f"its prompt has been through a chat template, without `{self.names['system']}`")
            return prompt
        if self._chat:
            messages = self._transcript(prompt)
            if isinstance(messages, str):
                return self._conversation(as_conversation(messages).messages, row)
            return self._conversation(messages if messages[-1]["content"] else messages[:-1], row)
        if not self._implies_chat:
            return prompt
        conversation = self._conversation(as_conversation(prompt).messages, row)
        if conversation.tools or conversation.arguments:
            self._doubt("it has tools or template arguments, which need a chat template")
        return conversation.as_text() + ("\n\n" if len(conversation.messages) > 1 else self.ending)

    def _is_templated(self, text: str) -> bool:
        """Whether a chat template has been applied to it already."""
        return self.config.detect and self.renderer.controls.opens_with_turn(text)

    def _conversation(self, messages: Messages, row: int) -> Conversation:
        if "history" in self.names:
            messages = _untrained(self.cells.history(row)) + messages
        system = self.cells.system(row)
        if system and messages[0]["role"] == "system":
            own = messages[0].get("content", "").strip()
            if not own:
                messages = [messages[0] | {"content": system}, *messages[1:]]
            elif own != system.strip():
                self._doubt(f"it has a system message, and another in `{self.names['system']}`")
        for role in {message["role"] for message in messages} - USUAL_ROLES:
            self.notes[f"with the unusual role {role!r}, whose messages are not trained"] += 1
        conversation = Conversation(messages, self.cells.tools(row), self.cells.arguments(row))
        return conversation.with_default_system(system or self.config.system)


def _split_system(messages: Messages) -> tuple[Messages, Messages]:
    count = 1 if messages and messages[0]["role"] == "system" else 0
    return messages[:count], messages[count:]


def _untrained(messages: Messages) -> Messages:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]

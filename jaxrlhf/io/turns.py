"""Which tokens a demonstration trains.

The rule: a turn trains exactly the tokens that the model would have to write, after exactly the prompt that it would be
given at that turn, up to a token that stops it. So each turn's prompt is rendered as it would be for sampling, and only
the reply is taken from the template's rendering of the finished turn. The two often disagree about all the rest.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxrlhf.errors import InputError
from jaxrlhf.io.controls import MARK
from jaxrlhf.io.conversations import Conversation, Message, as_conversation, is_trained
from jaxrlhf.io.drafts import Draft
from jaxrlhf.io.reasoning import THINK, Parts, Tags, split_message, tags_of
from jaxrlhf.io.rendering import STAND_IN, Renderer

Encode = Callable[[str], list[int]]

_END_OF_CONTEXT = "ENDOFCONTEXT5f3a9c"
"""Text that no message holds, to find where a template puts the last message before a reply."""


class Text(NamedTuple):
    ids: list[int]
    trained: list[bool]


class Turn(NamedTuple):
    prompt: str
    reply: str
    """It ends with its stop token, if the template writes one."""


class TurnEncoder:
    def __init__(self, renderer: Renderer, *, strict: bool = True) -> None:
        """Unless it is `strict`, reasoning that the model could not write is left out, and is no error."""
        self.renderer = renderer
        self.codec = renderer.codec
        self.strict = strict
        self.stop_ids = renderer.architecture.stop_ids
        self._stop = self._unmarked(self.stop_ids)
        # The tokenizer splits a text at these whatever lies around them.
        added = renderer.controls.added
        rigid = [i for i, token in added.items() if not (token.lstrip or token.normalized or token.single_word)]
        self._rigid_stop = self._unmarked(set(rigid) & set(self.stop_ids))

    def _unmarked(self, ids: Iterable[int]) -> re.Pattern[str]:
        """Matches these tokens where the template wrote them. Where content spells one, marks break up its letters."""
        pattern = self.renderer.controls.pattern(ids).pattern
        return re.compile(f"(?:{pattern})(?<!{MARK}.)")

    def draft_text(self, prompt: str, completion: str) -> Draft[list[Text]]:
        """Raw text, in which special tokens may be spelt. The completion is trained, and a stop token after it."""
        if any(stop.end() == len(completion.rstrip()) for stop in self._stop.finditer(completion)):
            completion = completion.rstrip()  # Text that a template has made ends in a stop token and a newline.

        def encode(text: str) -> list[int]:
            return self.codec.encode([text], templated=True)[0]

        def finish(encoded: list[list[int]]) -> list[Text]:
            prompt_ids, whole = encoded
            if self.codec.appends_eos:
                prompt_ids = prompt_ids[:-1]
            return [self._text(Text([], []), prompt_ids, self._continuation(prompt_ids, whole, completion, encode))]

        return Draft([prompt, prompt + completion], False, finish)

    def draft_conversation(self, conversation: Conversation) -> Draft[list[Text]]:
        """Turns share a text while each one's prompt begins with the tokens so far. Otherwise a new text starts."""
        turns = list(self.turns(conversation))
        pieces_of = {text: self._pieces(text) for turn in turns for text in (turn.prompt, turn.prompt + turn.reply)}
        pieces = list(dict.fromkeys(itertools.chain(*pieces_of.values())))

        def finish(encoded: list[list[int]]) -> list[Text]:
            ids_of = dict(zip(pieces, encoded, strict=True))

            def encode(text: str) -> list[int]:
                if text not in pieces_of:
                    return self.renderer.controls.encode_marked([text])[0]
                return list(itertools.chain(*map(ids_of.__getitem__, pieces_of[text])))

            texts: list[Text] = []
            for turn in turns:
                prompt_ids = encode(turn.prompt)
                reply = self._continuation(prompt_ids, encode(turn.prompt + turn.reply), turn.reply, encode)
                extends = bool(texts) and prompt_ids[: len(texts[-1].ids)] == texts[-1].ids
                texts.append(self._text(texts.pop() if extends else Text([], []), prompt_ids, reply))
            return texts

        return Draft(pieces, True, finish)

    def _pieces(self, text: str) -> list[str]:
        """Cut before each stop token, so that a conversation's early turns are not tokenised for each later one."""
        edges = [0, *(stop.start() for stop in self._rigid_stop.finditer(text)), len(text)]
        return [text[start:end] for start, end in itertools.pairwise(edges) if start < end]

    def _text(self, earlier: Text, prompt_ids: list[int], reply: list[int]) -> Text:
        if self.stop_ids and not (reply and reply[-1] in self.stop_ids):
            eos = self.codec.tokenizer.eos_token_id
            reply = [*reply, eos if eos in self.stop_ids else self.stop_ids[0]]
        context = [False] * (len(prompt_ids) - len(earlier.ids))
        return Text(self.renderer.checked(prompt_ids + reply), earlier.trained + context + [True] * len(reply))

    def _continuation(self, prompt_ids: list[int], whole: list[int], reply: str, encode: Encode) -> list[int]:
        """The reply's ids after `prompt_ids`, even where a token of the `whole` text would span the two."""
        if whole[: len(prompt_ids)] == prompt_ids:
            return whole[len(prompt_ids) :]
        # SentencePiece puts a space before a text of its own. After a character that is then removed, it does not.
        for lead in ("", "\n", "0"):
            lead_ids, ids = encode(lead), encode(lead + reply)
            if ids[: len(lead_ids)] == lead_ids:
                ids = ids[len(lead_ids) :]
                if self.codec.decode_continuation(prompt_ids, ids[:4])[:1] == reply[:1]:
                    return ids
        return encode(reply)

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        """Each assistant's turn that is trained. One that opens the conversation has no prompt, and is only context."""
        for index, message in enumerate(conversation.messages):
            if index and is_trained(message):
                context = conversation.with_messages(conversation.messages[:index])
                prompt = self.renderer.render(context, add_generation_prompt=True)
                yield Turn(prompt, self._until_stop(self._reply(context, prompt, message), message))

    def all_text(self, conversation: Conversation) -> str:
        """Every trained turn's prompt and reply, one after another."""
        return "".join(turn.prompt + turn.reply for turn in self.turns(conversation))

    def _reply(self, context: Conversation, prompt: str, message: Message) -> str:
        """All that follows `prompt` in the turn of `message`."""
        tags = tags_of(self.codec.template(context.tools))
        header, begun = (tags or THINK).split_prompt(prompt)
        is_open = begun.rstrip().endswith((tags or THINK).opening)
        parts = split_message(message, tags)
        turn = self._after(header, begun, context, message)
        if self.strict and tags and tags.are_out_of_place(content := message.get("content", "")):
            if self.renderer.controls.mark(content.strip(), turns_only=True) not in turn:
                raise InputError("a reply has reasoning after its start, and the chat template would cut it there")
            return turn.removeprefix(begun)
        if turn.startswith(begun) and not parts.reasoning and not is_open:
            return turn.removeprefix(begun)

        bare = turn if parts.answer == message else self._after(header, begun, context, parts.answer)
        reasoning = self.renderer.controls.mark(parts.reasoning, turns_only=True)
        has_reasoning = not reasoning or turn.count(reasoning) > bare.count(reasoning)
        is_closed = begun and not is_open
        if turn.startswith(begun) and has_reasoning and not is_closed:
            reply = turn.removeprefix(begun)
            closing = (tags or THINK).closing
            if not is_open or reply.count(closing) == 1 + parts.answer.get("content", "").count(closing):
                return reply

        # The template's finished turn lacks the reasoning, or the tags that its own prompt begins the reply with.
        answer = (tags or THINK).without_empty_reasoning(bare)
        if tags and is_open:
            return self._reasoning_text(parts, tags, begun.rpartition(tags.opening)[2]) + answer
        if tags and not begun:
            space = "\n" if parts.as_written is None else ""
            return tags.opening + space + self._reasoning_text(parts, tags, space) + answer
        if reasoning and self.strict:
            raise InputError(
                "a reply has reasoning, but the chat template's prompt rules that out; set enable_thinking in "
                "chat_template_arguments"
                if begun
                else "a reply has reasoning, and the chat template has no place for it; move it into the `content`"
            )
        return answer

    def _reasoning_text(self, parts: Parts, tags: Tags, space: str) -> str:
        """What lies between the opening tag, with the white `space` after it, and the answer."""
        if parts.as_written is not None:
            text = parts.as_written.lstrip() if space else parts.as_written
        else:
            text = parts.reasoning + space + tags.closing + (tags.before_answer if space else "")
        return self.renderer.controls.mark(text, turns_only=True)

    def _after(self, header: str, begun: str, context: Conversation, message: Message) -> str:
        """The template's rendering of `message`, from where the prompt's `header` ends."""
        finished = self.renderer.render(context.with_messages([*context.messages, message]))
        if not finished.startswith(header):
            # Earlier messages changed, as where the system message moves. Compare only what follows the last of them.
            *earlier, last = context.messages
            located = [*earlier, last | {"content": last.get("content", "") + _END_OF_CONTEXT}]
            prompt = self.renderer.render(context.with_messages(located), add_generation_prompt=True)
            _, found, header = prompt.removesuffix(begun).rpartition(_END_OF_CONTEXT)
            finished = self.renderer.render(context.with_messages([*located, message]))
            finished = finished.partition(_END_OF_CONTEXT)[2]
            if not found or not finished.startswith(header):
                raise InputError("the chat template opens a finished reply otherwise than it opens one for sampling")
        return finished.removeprefix(header)

    def _until_stop(self, reply: str, message: Message) -> str:
        if stop := self._stop.search(reply):
            return reply[: stop.end()]
        # Some models end a turn by opening the next one.
        if stop := self._stop.match(self._openings["tool" if message.get("tool_calls") else "user"]):
            return reply + stop[0]
        # The template closes the turn with ordinary text, which a response would show. A stop token takes its place.
        return reply.rstrip().removesuffix(self._after_reply().rstrip())

    @functools.cached_property
    def _openings(self) -> dict[str, str]:
        """For the user and for a tool, what the template writes between a reply and their next message."""
        openings = dict.fromkeys(("user", "tool"), "")
        for role in openings:
            with contextlib.suppress(InputError):
                openings[role] = self._after_reply({"role": role, "content": "x"})
        return openings

    def _after_reply(self, *following: Message) -> str:
        exchange = as_conversation("x").with_reply(STAND_IN)
        return self.renderer.render(Conversation([*exchange.messages, *following])).rpartition(STAND_IN)[2]

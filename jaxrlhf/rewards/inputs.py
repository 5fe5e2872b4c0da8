"""The tokens that a reward model reads, in `reward` and in `train` alike."""

import itertools
from typing import NamedTuple

from jaxrlhf.errors import InputError
from jaxrlhf.io.controls import unmark
from jaxrlhf.io.conversations import Conversation, as_conversation
from jaxrlhf.io.drafts import Draft
from jaxrlhf.io.omissions import OmissionCheck
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.rendering import STAND_IN
from jaxrlhf.io.text import shared_length


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]
    """For a text pair, which text each token belongs to."""
    start: int
    end: int
    """The completion's tokens are `ids[start:end]`."""


class InputEncoder:
    def __init__(self, model: Pretrained, kind: str | None = None) -> None:
        """`kind` is a reward's `input` setting."""
        if kind == "template" and not model.tokenizer.chat_template:
            raise InputError(f"the reward model {model.source.name} has no chat template")
        self.model = model
        self.kind = kind or ("template" if model.tokenizer.chat_template else "concatenation")
        self.renderer = model.renderer
        self.controls = self.renderer.controls
        self._check_template = OmissionCheck(self.renderer, self.renderer.render, "last")

    def encode(self, prompt: str | Conversation, completion: str, ended: bool) -> Encoded:
        """The completion is read as text, even where it spells a special token.

        Only a response that has `ended` gets its turn closed or, for a decoder with no template, an EOS.
        """
        if self.kind == "template":
            before, reply, after = self._render_around(as_conversation(prompt), completion)
            return self._encode_around(before, unmark(reply)[0], after if ended else "", templated=True)
        if self.kind == "pair":
            encoded = self._encode_pair(self._plain(prompt), completion)
        else:
            before = self._plain(prompt if isinstance(prompt, str) else prompt.with_reply(""))
            encoded = self._encode_around("" if self.kind == "completion" else before, completion, "", templated=False)
        return self._with_eos(encoded) if ended or not encoded.ids else encoded

    def draft_whole(self, text: str | Conversation) -> Draft[list[int]]:
        """One side of a preference pair. Raw text may hold special tokens."""
        if isinstance(text, str):
            if text.rstrip().endswith(self.model.tokenizer.eos_token or ()):  # A template has ended it already.
                return Draft([text], False, lambda encoded: encoded[0])
            return Draft([text], False, lambda encoded: self._with_eos(Encoded(encoded[0], [], 0, 0)).ids)
        if self.kind == "template":
            return Draft([self.renderer.render(text)], True, lambda encoded: encoded[0])
        *earlier, last = text.messages
        prompt = text.with_messages([*earlier, last | {"content": ""}])
        return Draft([], False, lambda _: self.encode(prompt, last.get("content", ""), ended=True).ids)

    def check_omissions(self, conversation: Conversation) -> None:
        """Raises an error if the model would not read some part of a conversation that ends with a reply."""
        if self.kind == "template":
            self._check_template(conversation)
            return
        has_calls = any("tool_calls" in message for message in conversation.messages)
        if conversation.tools or has_calls or "reasoning_content" in conversation.messages[-1]:
            raise InputError("tools, tool calls and reasoning are read only through a chat template")

    def _with_eos(self, encoded: Encoded) -> Encoded:
        ids, eos = encoded.ids, self.model.tokenizer.eos_token_id
        if self.model.architecture.causal and eos is not None and ids[-1:] != [eos]:
            return encoded._replace(ids=[*ids, eos], types=[*encoded.types, 0])
        return encoded

    def _plain(self, prompt: str | Conversation) -> str:
        """Raw text may hold special tokens, and a conversation's content may not."""
        return prompt if isinstance(prompt, str) else self.controls.mark(prompt.as_text())

    def _render_around(self, prompt: Conversation, completion: str) -> tuple[str, str, str]:
        """The rendered conversation in three parts: up to the reply, the reply as it is shown, and the rest."""
        before, found, after = self.renderer.render(prompt.with_reply(STAND_IN)).rpartition(STAND_IN)
        if not found:
            raise InputError("its chat template leaves the assistant's reply out")
        try:
            text = self.renderer.render(prompt.with_reply(completion))
        except InputError:  # Some templates refuse a reply that holds their own markup.
            text = ""
        if not text or not text.endswith(after):
            return before, self.controls.mark(completion), after
        text = text.removesuffix(after)
        start = shared_length(before, text)  # A template may move the reply's reasoning into a part of its own.
        return text[:start], text[start:], after

    def _encode_around(self, before: str, reply: str, after: str, *, templated: bool) -> Encoded:
        """`before` and `after` have marks, and `reply` has none: all of it is content."""
        before, marked_before = unmark(before)
        after, marked_after = unmark(after)
        first, last = len(before), len(before) + len(reply)
        content = [*marked_before, (first, last), *((last + start, last + end) for start, end in marked_after)]
        tokens = self.controls.encode(before + reply + after, content, templated=templated)
        ids = [token.id for token in tokens]
        own = [
            index
            for index, token in enumerate(tokens)
            if max(token.start, first) < min(token.end, last) and not self.controls.is_control(token.id)
        ]
        if own:
            return Encoded(ids, [0] * len(ids), own[0], own[-1] + 1)
        added = sum(1 for _ in itertools.takewhile(lambda token: token.start == token.end, reversed(tokens[1:])))
        start = sum(token.end <= first for token in tokens[: len(tokens) - added])
        return Encoded(ids, [0] * len(ids), start, start)

    def _encode_pair(self, first: str, completion: str) -> Encoded:
        """The two texts take the places of two letters in the tokenizer's own frame for a pair."""
        frame = self.model.tokenizer(["a"], ["a"])
        frame_types = frame.get("token_type_ids", [[0] * len(frame["input_ids"][0])])[0]
        texts = {
            0: self._encode_around(first, "", "", templated=True).ids,
            1: self._encode_around("", completion, "", templated=True).ids,
        }
        ids: list[int] = []
        types: list[int] = []
        start = 0
        places = zip(frame.sequence_ids(0), frame["input_ids"][0], frame_types, strict=True)
        for sequence, group in itertools.groupby(places, key=lambda place: place[0]):
            _, own, own_types = map(list, zip(*group, strict=True))
            if sequence is not None:
                start, own, own_types = len(ids), texts[sequence], own_types[:1] * len(texts[sequence])
            ids += own
            types += own_types
        return Encoded(ids, types, start, start + len(texts[1]))

    def truncate(self, encoded: Encoded, side: str) -> Encoded:
        """Cuts to the context, sparing markers such as [CLS], [SEP] and EOS.

        From the `start`, the prompt goes first. From the `end`, the completion goes first but keeps half of the
        context, so that a long prompt cannot leave a prompt's samples all alike.
        """
        ids, context = encoded.ids, self.model.architecture.context
        if len(ids) <= context:
            return encoded
        prompt = [index for index in range(encoded.start) if not self.controls.is_control(ids[index])]
        completion = list(range(encoded.start, encoded.end))
        if side == "start":
            order = prompt + completion
        else:
            spared = completion[: context // 2]
            order = [*reversed(completion[len(spared) :]), *reversed(prompt), *reversed(spared)]
        cut = set(list(dict.fromkeys([*order, *range(len(ids))]))[: len(ids) - context])
        kept = [index for index in range(len(ids)) if index not in cut]
        start, end = (sum(index < edge for index in kept) for edge in (encoded.start, encoded.end))
        return Encoded([ids[index] for index in kept], [encoded.types[index] for index in kept], start, end)

"""Keeping content from opening or ending a turn.

A chat template returns one string, in which a control token that a user spelt looks like one that the template wrote.
So before content goes to the template, each character of such a spelling gets a mark in front of it. The marks pass
through the template, and `ControlTokens.encode` then gives those characters the tokens of ordinary text.
"""

import bisect
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tokenizers

from jaxrlhf.errors import InputError
from jaxrlhf.io.conversations import Messages
from jaxrlhf.io.text import Codec
from jaxrlhf.models.architecture import Architecture

MARK = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's own use. Where content has one, it is marked too."""
_MARKED = re.compile(f"{MARK}(.?)", re.DOTALL)
_BOUNDARY = "\ufdd1boundary\ufdd1"
_REASONING_TAG = re.compile(r"[<\[]/?(\w+:)?(think|thinking|thought)[>\]]|<\|channel>|<channel\|>", re.IGNORECASE)

Span = tuple[int, int]


class Token(NamedTuple):
    id: int
    start: int
    end: int
    """Its characters are `text[start:end]`. A token that the tokenizer adds by itself has none."""


class ControlTokens:
    def __init__(self, codec: Codec, architecture: Architecture) -> None:
        self.codec = codec
        self.architecture = architecture
        self.added = codec.tokenizer.added_tokens_decoder

    @functools.cached_property
    def turn_ids(self) -> frozenset[int]:
        """The added tokens that begin or end a text, a turn or a tool's result."""
        tokenizer = self.codec.tokenizer
        named = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *self.architecture.stop_ids]
        between_turns = self._text_between_turns()
        written = [index for index, token in self.added.items() if token.content in between_turns]
        return self._without_markup([*named, *written])

    @functools.cached_property
    def all_ids(self) -> frozenset[int]:
        """`turn_ids`, and every other special token."""
        special = {index for index, token in self.added.items() if token.special}
        return self.turn_ids | self._without_markup(special)

    def _without_markup(self, ids: Iterable[int]) -> frozenset[int]:
        """A template also writes white space and the tags of empty reasoning, both of which content may hold."""
        spellings = {index: self.added[index].content for index in ids if index in self.added}
        return frozenset(
            index for index, text in spellings.items() if text.strip() and not _REASONING_TAG.fullmatch(text)
        )

    def _text_between_turns(self) -> str:
        """What the template writes around the messages of each role, but not inside a tool call."""
        system, user, assistant, tool = ({"role": role} for role in ("system", "user", "assistant", "tool"))
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        calling: Messages = [user, assistant | {"tool_calls": [call]}]
        text = self._try([user, assistant, user]) + self._try([user, assistant]) + self._try([system, user])
        call_alone = self._try(calling)
        with_result = self._try([*calling, tool | {"name": "f", "tool_call_id": call["id"]}])
        of_results = [
            x.content for x in self.added.values() if x.content in with_result and x.content not in call_alone
        ]
        return "\0".join([text, *of_results])

    def _try(self, messages: Messages) -> str:
        """The rendering, or nothing if the template refuses such messages."""
        for content in ("x", [{"type": "text", "text": "x"}]):
            with contextlib.suppress(InputError):
                filled = [message | {"content": content} for message in messages]
                return self.codec.render(filled, add_generation_prompt=messages[-1]["role"] != "assistant")
        return ""

    @functools.cached_property
    def _spellings(self) -> dict[bool, re.Pattern[str]]:
        return {True: self.pattern(self.turn_ids, MARK), False: self.pattern(self.all_ids, MARK)}

    def pattern(self, ids: Iterable[int], *others: str) -> re.Pattern[str]:
        """Matches the longest spelling of any of the added tokens among `ids`."""
        spellings = [self.added[index].content for index in ids if index in self.added]
        return re.compile("|".join(map(re.escape, sorted([*spellings, *others], key=len, reverse=True))) or "(?!)")

    @functools.cached_property
    def _normalizer(self) -> Any:
        """The tokenizer's, if it can turn other characters into a control token, as lower-casing does."""
        applies = any(self.added[index].normalized for index in self.all_ids)
        return self.codec.tokenizer.backend_tokenizer.normalizer if applies else None

    def opens_with_turn(self, text: str) -> bool:
        return bool(self._spellings[True].match(text))

    def has_turns(self, text: str) -> bool:
        """Whether it holds a token of the turns, apart from those that begin and end any text."""
        tokenizer = self.codec.tokenizer
        inner = text.strip().removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token or "")
        return bool(self._spellings[True].search(inner))

    def is_control(self, index: int) -> bool:
        """The token for unknown words is special, but unless it has another job it stands for text."""
        return index in self.turn_ids or (index in self.all_ids and index != self.codec.tokenizer.unk_token_id)

    def mark(self, value: Any, *, turns_only: bool = False) -> Any:
        """Marks the control tokens that are spelt in a text, or anywhere in a message, its keys included."""
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item, turns_only=turns_only) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item, turns_only=turns_only) for item in value]
        if not isinstance(value, str):
            return value
        spellings = self._spellings[turns_only]
        if self._normalizer:
            hidden = len(spellings.findall(self._normalizer.normalize_str(value))) > len(spellings.findall(value))
            spellings = re.compile(r"\S+") if hidden else spellings
        return spellings.sub(lambda match: "".join(MARK + character for character in match[0]), value)

    def encode_marked(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts that a chat template made from marked content."""
        encoded = self.codec.encode(texts, templated=True)
        return [
            [token.id for token in self.encode(*unmark(text), templated=True)] if MARK in text else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def encode(self, text: str, content: Sequence[Span], *, templated: bool) -> list[Token]:
        """The tokens of `text`, with no control token and no id that lacks an embedding inside the `content` spans.

        The spans are in order and do not overlap.
        """
        options = {"return_offsets_mapping": True, "truncation": False, "verbose": False}
        encoded = self.codec.tokenizer(text, add_special_tokens=not templated, **options)
        tokens = [Token(index, *span) for index, span in zip(encoded.input_ids, encoded.offset_mapping, strict=True)]
        ends = [end for _, end in content]

        def is_spelt(token: Token) -> bool:
            """A control token may take the white space around it, which does not make it the content's."""
            spelling = text[token.start : token.end]
            start = token.end - len(spelling.lstrip())
            after = bisect.bisect_right(ends, start)
            return after < len(ends) and max(content[after][0], start) < start + len(spelling.strip())

        forbidden = {
            token for token in tokens if self._is_forbidden(token.id) and not self._is_unknown_word(text, token)
        }
        spelt = set(filter(is_spelt, forbidden))
        result = []
        # Between two real control tokens the tokenizer works by itself, so such a stretch can be done again alone.
        for _, group in itertools.groupby(tokens, key=lambda token: token in forbidden and token not in spelt):
            stretch = list(group)
            result += stretch if spelt.isdisjoint(stretch) else self._encode_plainly(text, stretch)
        return result[1:] if not templated and self.codec.repeats_bos([x.id for x in result[:2]]) else result

    def _is_forbidden(self, index: int) -> bool:
        return index in self.all_ids or index >= self.architecture.vocab_size

    def _is_unknown_word(self, text: str, token: Token) -> bool:
        """The token for unknown words is special, and ordinary text needs it all the same."""
        tokenizer = self.codec.tokenizer
        return token.id == tokenizer.unk_token_id and tokenizer.unk_token not in text[token.start : token.end]

    def _encode_plainly(self, text: str, stretch: list[Token]) -> list[Token]:
        """The characters of `stretch` as ordinary text."""
        start, end = stretch[0].start, stretch[-1].end
        # Some tokenizers put a space at the start of a text, and none after an added token.
        lead = _BOUNDARY if start else ""
        encoded = self._without_control_tokens.encode(lead + text[start:end], add_special_tokens=False)
        tokens = []
        for piece, (first, last) in list(zip(encoded.tokens, encoded.offsets, strict=True))[1 if lead else 0 :]:
            span = (first + start - len(lead), last + start - len(lead))
            token = Token(self.codec.tokenizer.convert_tokens_to_ids(piece), *span)
            if piece != _BOUNDARY and (not self._is_forbidden(token.id) or self._is_unknown_word(text, token)):
                tokens.append(token)
                continue
            # It is an ordinary word of the vocabulary too, or has no embedding, so it is spelt letter by letter.
            letters = itertools.chain(*self.codec.encode(list(text[token.start : token.end]), templated=True))
            tokens += [Token(index, *span) for index in letters if not self._is_forbidden(index)]
        return tokens

    @functools.cached_property
    def _without_control_tokens(self) -> tokenizers.Tokenizer:
        """Its other added tokens may have other ids."""
        stored = json.loads(self.codec.tokenizer.backend_tokenizer.to_str())
        kept = [token for token in stored["added_tokens"] if token["id"] not in self.all_ids]
        changes = {"added_tokens": kept, "truncation": None, "padding": None}
        plain = tokenizers.Tokenizer.from_str(json.dumps(stored | changes))
        plain.add_tokens([tokenizers.AddedToken(_BOUNDARY, normalized=False)])
        return plain


def unmark(text: str) -> tuple[str, list[Span]]:
    """The text without its marks, and the places in it of the characters that had one."""
    starts = [match.start() - count for count, match in enumerate(_MARKED.finditer(text))]
    return _MARKED.sub(r"\1", text), [(start, start + 1) for start in starts]

"""Between text or chat messages and token ids."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tokenizers

from jaxrlhf.errors import InputError, Interrupted, first_line
from jaxrlhf.limits import MAX_TEXT_BYTES, MEGABYTE

_PIECE_CHARACTERS = 2**18

Messages = list[dict[str, Any]]
Prompt = str | Messages


def check_text_size(value: Any) -> None:
    """Refuses a text, or messages, that would take gigabytes to tokenise."""
    size = sum(len(text.encode(errors="replace")) for text in _texts_in(value))
    if size > MAX_TEXT_BYTES:
        raise InputError(f"its text has {size / MEGABYTE:.1f} MB, and the limit is {MAX_TEXT_BYTES // MEGABYTE} MB")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest beginning that two sequences share."""
    differences = (index for index, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differences, min(len(first), len(second)))


@dataclasses.dataclass(frozen=True)
class Codec:
    tokenizer: Any
    date: datetime.datetime
    """What a chat template takes for the present, so that prompts do not change at midnight."""

    @functools.cached_property
    def _dated_template(self) -> str:
        """transformers passes no functions to a template, so a macro takes the place of its `strftime_now`."""
        template = self.tokenizer.get_chat_template()
        if "strftime_now" not in template:
            return template
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTxXyY"]
        fills = "".join(f" | replace({code!r}, {self.date.strftime(code)!r})" for code in codes)
        return f"{{% macro strftime_now(format) %}}{{{{ format{fills} }}}}{{% endmacro +%}}{template}"

    def render(self, messages: Messages, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("the prompt is chat messages, but the model has no chat template")
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._dated_template, tokenize=False, **options
            )
        except Interrupted:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template refuses the messages: {first_line(error)}") from error

    def prompt_text(self, prompt: Prompt) -> str:
        """Chat ends with the assistant's turn open: a new one, or the last message if that is the assistant's."""
        check_text_size(prompt)
        if isinstance(prompt, str):
            return prompt
        continuing = prompt[-1]["role"] == "assistant"
        return self.render(prompt, add_generation_prompt=not continuing, continue_final_message=continuing)

    def encode(self, texts: Sequence[str], *, templated: bool) -> list[list[int]]:
        """A chat template writes its own special tokens, so only raw text gets the tokenizer's. Nothing is cut."""
        options = {"add_special_tokens": not templated, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(list(texts), truncation=False, padding=False, **options)["input_ids"] if texts else []

    def is_far_longer(self, value: Any, tokens: int) -> bool:
        """Whether a very long text, or messages, plainly has more than `tokens`. It reads only as much as shows that.

        Tokenising takes some hundred times a text's size in memory, so this works on pieces.
        """
        text, count = "".join(_texts_in(value)), 0
        for start in range(0, len(text) if len(text) > _PIECE_CHARACTERS else 0, _PIECE_CHARACTERS):
            count += len(self.encode([text[start : start + _PIECE_CHARACTERS]], templated=True)[0])
            if count > 2 * tokens:
                return True
        return False

    def encode_with_content(
        self, before: str, content: str, after: str, vocab_size: int, *, templated: bool
    ) -> tuple[list[int], int, int]:
        """The ids of three texts in a row, and where those of `content` start and end.

        `content` is only text. Where it spells a control token, or one past `vocab_size`, it gets the ordinary tokens
        of those characters.
        """
        text, first, last = before + content + after, len(before), len(before) + len(content)
        options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "verbose": False}
        encoded = self.tokenizer(text, add_special_tokens=not templated, truncation=False, **options)
        ids, offsets, added = encoded["input_ids"], encoded["offset_mapping"], encoded["special_tokens_mask"]

        def is_forbidden(token: int) -> bool:
            return token in self.control_ids or token >= vocab_size

        def in_content(index: int) -> bool:
            """A control token may take the white space around it, which does not make it the content's."""
            begin, end = max(offsets[index][0], first), min(offsets[index][1], last)
            return bool(text[begin:end].strip()) if is_forbidden(ids[index]) else begin < end

        start = next(filter(in_content, range(len(ids))), None) if content else None
        if start is None:
            trailing = sum(1 for _ in itertools.takewhile(bool, reversed(added[1:])))
            start = sum(end <= first for _, end in offsets[: len(ids) - trailing])
            return ids, start, start
        end = next(filter(in_content, reversed(range(len(ids))))) + 1
        if self.control_ids.isdisjoint(ids[start:end]) and max(ids[start:end]) < vocab_size:
            return ids, start, end
        plain = self._encode_plainly(text[offsets[start][0] : offsets[end - 1][1]], is_forbidden)
        return ids[:start] + plain + ids[end:], start, start + len(plain)

    def _encode_plainly(self, text: str, is_forbidden: Callable[[int], bool]) -> list[int]:
        encoded, ids = self._without_control_tokens.encode(text, add_special_tokens=False), []
        for token, (begin, end) in zip(encoded.tokens, encoded.offsets, strict=True):
            if not is_forbidden(index := self.tokenizer.convert_tokens_to_ids(token)):
                ids.append(index)
                continue
            # It is an ordinary word of the vocabulary too, or has no embedding, so it is spelt letter by letter.
            letters = itertools.chain.from_iterable(self.encode(list(text[begin:end]), templated=True))
            ids += [letter for letter in letters if not is_forbidden(letter)]
        return ids

    @functools.cached_property
    def control_ids(self) -> frozenset[int]:
        """The special tokens, and any other added tokens that the chat template puts between turns."""
        added = self.tokenizer.added_tokens_decoder
        ids = {index for index, token in added.items() if token.special} | set(self.tokenizer.all_special_ids)
        with contextlib.suppress(InputError):
            text = self.render([{"role": role, "content": "x"} for role in ("user", "assistant", "user")])
            # A template may add empty reasoning, whose tags a policy is meant to write.
            markup = {index: token.content for index, token in added.items() if "think" not in token.content.lower()}
            ids |= {index for index, content in markup.items() if content.strip() and content in text}
        unknown = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id, self.tokenizer.bos_token_id}
        return frozenset(ids - unknown)

    @functools.cached_property
    def _without_control_tokens(self) -> tokenizers.Tokenizer:
        """Its other added tokens may have other ids."""
        stored = json.loads(self.tokenizer.backend_tokenizer.to_str())
        kept = [token for token in stored["added_tokens"] if token["id"] not in self.control_ids]
        changes = {"added_tokens": kept, "truncation": None, "padding": None}
        return tokenizers.Tokenizer.from_str(json.dumps(stored | changes))

    def decode_continuation(self, context: list[int], ids: list[int]) -> str:
        """The text that `ids` add after `context`, without special tokens.

        Decoded alone, a SentencePiece continuation would lose its leading space.
        """
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        tail = context[-8:]
        before, whole = self.tokenizer.decode(tail, **options), self.tokenizer.decode(tail + ids, **options)
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(ids, **options)

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character whose bytes span tokens goes to the last of them."""
        pieces, start, special = [], 0, set(self.tokenizer.all_special_ids)
        for end, token in enumerate(ids, 1):
            text = self.decode_continuation(ids[max(start - 8, 0) : start], ids[start:end])
            if token in special:
                text += self.tokenizer.convert_ids_to_tokens(token)
            whole = not text.endswith("\N{REPLACEMENT CHARACTER}") or end in (start + 4, len(ids))
            pieces.append(text * whole)
            start = end if whole else start
        return pieces

    def end_of_turn(self) -> int | None:
        """The added token with which the chat template closes the assistant's turn, if it has one."""
        marker = "the reply ends here"
        try:
            text = self.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker}])
        except InputError:
            return None
        _, found, after = text.rpartition(marker)
        added = self.tokenizer.get_added_vocab()
        closers = [token for token in added if found and token.strip() and after.lstrip().startswith(token)]
        return added[max(closers, key=len)] if closers else None

"""Between text or chat messages and token ids."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Sequence
from typing import Any

from jaxrlhf.errors import InputError, Interrupted, first_line
from jaxrlhf.io.conversations import Conversation, Messages
from jaxrlhf.limits import MAX_TEXT_BYTES, MEGABYTE

_PIECE_CHARACTERS = 2**18

Prompt = str | Messages


def check_text_size(value: Any) -> None:
    """Refuses a text, or messages, that would take gigabytes to tokenise."""
    size = sum(len(text.encode(errors="replace")) for text in texts_in(value))
    if size > MAX_TEXT_BYTES:
        raise InputError(f"its text has {size / MEGABYTE:.1f} MB, and the limit is {MAX_TEXT_BYTES // MEGABYTE} MB")


def texts_in(value: Any) -> list[str]:
    """Every text in a cell or a conversation, however deep. It is a loop because every row of a file comes here."""
    texts = []
    values = [value]
    for item in values:
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict):
            values += item.values()
        elif isinstance(item, list):
            values += item
        elif isinstance(item, Conversation):
            values += [item.messages, item.tools, item.arguments]
    return texts


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest beginning that two sequences share."""
    differences = (index for index, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differences, min(len(first), len(second)))


@dataclasses.dataclass(frozen=True)
class Codec:
    tokenizer: Any
    date: datetime.datetime
    """What a chat template takes for the present, so that prompts do not change at midnight."""

    def template(self, tools: Any = None) -> str:
        """A model may have a template of its own for conversations with tools."""
        return _dated(self.tokenizer.get_chat_template(tools=tools), self.date)

    def render(self, messages: Messages, **options: Any) -> str:
        """The chat template on `messages` just as they are. Data goes through a `Renderer` instead."""
        if not self.tokenizer.chat_template:
            raise InputError("chat messages need a chat template, and the model has none: set chat_template")
        try:
            template = self.template(options.get("tools"))
            return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Interrupted:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template refuses the messages: {first_line(error)}") from error

    def encode(self, texts: Sequence[str], *, templated: bool) -> list[list[int]]:
        """A chat template writes its own special tokens, so only raw text gets the tokenizer's. Nothing is cut."""
        options = {"add_special_tokens": not templated, "return_attention_mask": False, "verbose": False}
        rows = self.tokenizer(list(texts), truncation=False, padding=False, **options)["input_ids"] if texts else []
        return rows if templated else [ids[1:] if self.repeats_bos(ids) else ids for ids in rows]

    def repeats_bos(self, ids: Sequence[int]) -> bool:
        """Whether the tokenizer put its BOS before raw text that had one, as text that was templated beforehand has."""
        return bool(self._added_to_raw_text) and list(ids[:2]) == [self.tokenizer.bos_token_id] * 2

    @functools.cached_property
    def appends_eos(self) -> bool:
        return self.tokenizer("x")["input_ids"][-1:] == [self.tokenizer.eos_token_id]

    @functools.cached_property
    def _added_to_raw_text(self) -> list[int]:
        return self.tokenizer("")["input_ids"]

    def is_far_longer(self, value: Any, tokens: int) -> bool:
        """Whether a very long text, or messages, plainly has more than `tokens`. It reads only as much as shows that.

        Tokenising takes some hundred times a text's size in memory, so this works on pieces.
        """
        text, count = "".join(texts_in(value)), 0
        for start in range(0, len(text) if len(text) > _PIECE_CHARACTERS else 0, _PIECE_CHARACTERS):
            count += len(self.encode([text[start : start + _PIECE_CHARACTERS]], templated=True)[0])
            if count > 2 * tokens:
                return True
        return False

    def decode_continuation(self, context: list[int], ids: list[int], *, skip_special_tokens: bool = True) -> str:
        """The text that `ids` add after `context`.

        Decoded alone, a SentencePiece continuation would lose its leading space.
        """
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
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
        closing = self._after_reply()
        added = self.tokenizer.get_added_vocab()
        written = sorted((token for token in added if token.strip() and token in closing), key=len, reverse=True)
        # A template may close the text, and then the turn. The model writes both only if every turn ends that way.
        ends_every_turn = closing and self._after_reply({"role": "user", "content": "x"}).startswith(closing)
        if ends_every_turn and (last := [x for x in written if closing.endswith(x)]):
            return added[last[0]]
        return next((added[token] for token in written if closing.startswith(token)), None)

    def _after_reply(self, *following: dict[str, Any]) -> str:
        """What the template writes after the text of a reply, or nothing if it refuses one."""
        marker = "the reply ends here"
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker}, *following]
        for in_parts in (False, True):
            parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
            with contextlib.suppress(InputError):
                _, found, after = self.render(parts if in_parts else messages).rpartition(marker)
                if found:
                    return after.strip()
        return ""


@functools.lru_cache
def _dated(template: str, date: datetime.datetime) -> str:
    """transformers passes no functions to a template, so a macro takes the place of its `strftime_now`."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTxXyY"]
    fills = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{fills} }}}}{{% endmacro +%}}{template}"

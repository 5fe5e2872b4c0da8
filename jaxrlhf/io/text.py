"""Between text or chat messages and token ids."""

import dataclasses
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import jinja2

from jaxrlhf.errors import InputError, first_line

Messages = list[dict[str, Any]]
Prompt = str | Messages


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
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses the messages: {first_line(error)}") from error

    def prompt_text(self, prompt: Prompt) -> str:
        """Chat ends with the assistant's turn open: a new one, or the last message if that is the assistant's."""
        if isinstance(prompt, str):
            return prompt
        continuing = prompt[-1]["role"] == "assistant"
        return self.render(prompt, add_generation_prompt=not continuing, continue_final_message=continuing)

    def encode(self, texts: Sequence[str], *, templated: bool) -> list[list[int]]:
        """A chat template writes its own special tokens, so only raw text gets the tokenizer's. Nothing is cut."""
        options = {"add_special_tokens": not templated, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(list(texts), truncation=False, padding=False, **options)["input_ids"] if texts else []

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

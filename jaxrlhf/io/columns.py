"""The settings that say how rows are read, and finding the columns that hold each part of a conversation."""

import string
from typing import Literal, Self

import pydantic

from jaxrlhf.errors import InputError
from jaxrlhf.io.conversations import from_json
from jaxrlhf.io.tables import Table, TableConfig

Kind = Literal["prompt", "demonstration", "pair"]
"""What a command needs of a row."""

_NAMES = {
    "prompt": ("prompt", "question", "instruction", "problem", "query"),
    "messages": ("messages", "conversations", "conversation", "input.messages"),
    "completion": ("completion", "response", "output", "answer", "solution"),
    "text": ("text",),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "input": ("input", "context"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions", "input.tools"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
"""For each part, its own name and then those that datasets give it."""
_BESIDE = ("system", "tools", "chat_template_kwargs")


class RowConfig(TableConfig):
    column: str | None = None
    """The column of the prompt, as text or chat messages. Like any column's name it may be dotted: `info.question`."""
    template: str | None = None
    """Instead, the prompt as text with `{column}` fields. Write a brace that is text twice."""
    messages_column: str | None = None
    """Instead, the column of a whole conversation."""
    system_column: str | None = None
    """The column of each row's system message."""
    tools_column: str | None = None
    """The column of each row's tool schemas."""
    chat_template_kwargs_column: str | None = None
    """The column of each row's variables for the chat template."""
    detect: bool = True
    """Look for the usual layouts. If false, only `prompt`, `completion`, `messages`, `text`, `chosen`, `rejected` and
    the columns named here are read, and a text is never taken for messages or for a repeat of its prompt."""
    chat: bool | None = None
    """Make a text prompt the user's message, for the model's chat template. By default it depends on the layout."""
    system: str | None = None
    """A system message for every row that has none. It implies `chat`."""
    bad_rows: Literal["error", "drop", "keep"] = "error"
    """What to do about a row that cannot be right. `keep` uses it as far as it can be read."""
    too_long: Literal["error", "drop"] = "error"
    """What to do about a row with too many tokens. It is never cut."""

    @pydantic.model_validator(mode="after")
    def _template_is_plain(self) -> Self:
        for _, field, spec, conversion in string.Formatter().parse(self.template or ""):
            if field == "" or spec or conversion:
                raise ValueError("template fields must be plain, as in {question}; write a brace that is text twice")
        return self

    @property
    def template_fields(self) -> list[str]:
        return [field for _, field, _, _ in string.Formatter().parse(self.template or "") if field]

    def given_column(self, part: str) -> str | None:
        return getattr(self, _setting_for(part), None)

    def expected_columns(self, kind: Kind) -> list[str]:
        """The names that a file's header may have. The first is what the lines of a plain text file are."""
        lines = "prompt" if kind == "prompt" else "text"
        given = [*map(self.given_column, _NAMES), *self.template_fields]
        usual = [name for names in _NAMES.values() for name in names]
        return [self.given_column(lines) or lines, *filter(None, given), *usual]


class ExampleConfig(RowConfig):
    """Demonstrations for `sft`, or preference pairs for `reward`."""

    completion_column: str | None = None
    """For `sft`, the column of the reply to the prompt, as text or messages."""
    text_column: str | None = None
    """Instead, a column of raw text, all of which is trained."""
    chosen_column: str | None = None
    """For `reward`, the column of the better reply."""
    rejected_column: str | None = None
    """For `reward`, the column of the worse reply."""
    max_tokens: int | None = pydantic.Field(None, ge=2)
    """The most tokens in a text. By default, the model's context."""

    def looks_like_pairs(self, table: Table) -> bool:
        if self.completion_column or self.text_column:
            return False
        return bool(self.rejected_column) or any(map(table.find, _NAMES["rejected"]))


def _setting_for(part: str) -> str:
    return "column" if part == "prompt" else f"{part}_column"


def find_columns(table: Table, config: RowConfig, kind: Kind) -> dict[str, str]:
    """The name of the column for each part that the rows have. With a `template`, the prompt's name is empty."""
    finder = _Finder(table, config, kind)
    if kind == "demonstration":
        found = finder.demonstration()
    elif kind == "pair":
        found = finder.context() | {side: finder.usual(side) or side for side in ("chosen", "rejected")}
    else:
        found = finder.context() or finder.only("chosen", finder.own("chosen") if config.detect else None)
        found = found or {"prompt": "prompt"}
    if config.detect and not config.column and found.get("prompt") in _NAMES["prompt"][1:]:
        found |= finder.only("input", finder.usual("input")) | finder.only("history", finder.usual("history"))
    for part in _BESIDE if "text" not in found else ():
        found |= finder.only(part, finder.usual(part) if config.detect else config.given_column(part))
    return found


def has_chat_columns(table: Table) -> bool:
    """Whether the rows hold conversations or preference pairs, even if a command reads only their prompts."""
    return any(map(table.find, (*_NAMES["messages"], *_NAMES["rejected"])))


class _Finder:
    def __init__(self, table: Table, config: RowConfig, kind: Kind) -> None:
        self.table = table
        self.config = config
        self.kind = kind

    def own(self, part: str) -> str | None:
        """The column that a setting names, or else the one that is named after the part."""
        if part == "prompt" and self.config.template is not None:
            return ""
        return self.config.given_column(part) or (part if self.table.find(part) else None)

    def usual(self, part: str) -> str | None:
        """`own`, or else the one column that has another usual name for the part."""
        if (own := self.own(part)) is not None or not self.config.detect:
            return own
        present = [name for name in _NAMES[part] if self.table.find(name)]
        if len(present) > 1:
            raise InputError(
                f"{self.table.name} has both `{present[0]}` and `{present[1]}`; say which is the {part} with "
                f"data.{_setting_for(part)}"
            )
        return present[0] if present else None

    def only(self, part: str, name: str | None) -> dict[str, str]:
        return {} if name is None else {part: name}

    def question(self) -> dict[str, str]:
        alone = "input" if self.config.detect and self.table.find("input") else None
        name = self.usual("prompt")
        return self.only("prompt", alone if name is None else name)

    def context(self) -> dict[str, str]:
        """What comes before the reply."""
        if not self.config.messages_column and self.own("prompt") is not None:
            return self.question()
        if not self.config.messages_column and self._sides_are_whole():
            return self.question()
        if self.config.messages_column or self.config.detect:
            return self.only("messages", self.usual("messages")) or self.question()
        return {}

    def _sides_are_whole(self) -> bool:
        """Whether `chosen` holds whole conversations, so that another column of messages is not their prompt."""
        name = self.own("chosen")
        first = from_json(self.table.column(name)[0]) if name else None
        return self.kind != "demonstration" and isinstance(first, list) and len(first) > 1

    def demonstration(self) -> dict[str, str]:
        given = self.config.given_column
        if text := given("text"):
            return {"text": text}
        completion = self.own("completion")
        names_a_prompt = given("prompt") or self.config.template is not None
        if not (given("completion") or names_a_prompt):
            has_both = completion and self.own("prompt") and not given("messages")
            if not has_both and (messages := self.usual("messages")):
                return {"messages": messages} | self.only("completion", completion if self.config.detect else None)
        if (context := self.context()) and (completion := self.usual("completion")):
            return context | {"completion": completion}
        if completion and given("completion"):
            return {"completion": completion}
        if self.own("text") and not names_a_prompt:
            return {"text": "text"}
        raise InputError(
            f"{self.table.name} needs `messages`, `prompt` and `completion`, or `text`, and has "
            f"{list(self.table.columns)[:20]}; name its columns with data.column and data.completion_column, or with "
            "data.messages_column"
        )

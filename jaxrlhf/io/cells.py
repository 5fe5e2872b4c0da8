"""Reading each part of a row from its cell, in whatever form the file's format gave it."""

import ast
import math
import re
import string
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.io.columns import RowConfig
from jaxrlhf.io.conversations import Messages, from_json, read_messages, read_tools
from jaxrlhf.io.tables import Table

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|assistant|system|human|gpt)["']""", re.IGNORECASE)
_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")


class Cells:
    """The columns that `names` gives for each part. Errors name the column, and not the row."""

    def __init__(self, table: Table, config: RowConfig, names: dict[str, str]) -> None:
        self.table = table
        self.config = config
        self.names = names
        self._cells = {part: table.column(name) for part, name in self.names.items() if name}
        self._fields = {field: table.column(field) for field in config.template_fields}

    def unused_columns(self) -> list[str]:
        used = {self.table.find(name) for name in (*self.names.values(), *self._fields)}
        return [name for name in self.table.columns if name not in used]

    def description(self) -> str:
        """Which column gives which part, however the file spells their names."""
        named = (f"{part} from {name.casefold() or self.config.template!r}" for part, name in self.names.items())
        return ", ".join(named)

    def given(self, part: str, row: int) -> Any:
        """The value as the file has it, or None."""
        value = self._cells[part][row] if part in self._cells else None
        return None if _is_blank(value) else value

    def of_row(self, row: int) -> list[Any]:
        return [column[row] for column in (*self._cells.values(), *self._fields.values())]

    def _value(self, part: str, row: int) -> Any:
        value = self.given(part, row)
        return _without_padding(value) if self.table.cells == "arrow" else value

    def read(self, part: str, row: int) -> str | Messages:
        """A cell that holds text or messages."""
        value = self._value(part, row)
        if isinstance(value, str):
            if not self._spells_messages(part, value):
                return value
        elif value is None:
            raise InputError(f"`{self.names[part]}` is missing")
        elif type(value) in (int, float) and part not in ("prompt", "messages"):
            return str(value)  # As a spreadsheet would have it.
        try:
            value = _parse(value) if isinstance(value, str) else value
            return read_messages([value] if isinstance(value, dict) else value)
        except InputError as error:
            raise InputError(f"`{self.names[part]}` {error}") from error

    def _spells_messages(self, part: str, text: str) -> bool:
        """A reply in a CSV file may itself be JSON, so there it takes a message's role and content to tell."""
        if not _LIST_OF_OBJECTS.match(text):
            return False
        may_be_json = self.config.detect and self.table.cells == "text"
        return part == "messages" or bool(may_be_json and _ROLE.search(text) and _CONTENT.search(text))

    def text(self, part: str, row: int) -> str:
        text = self.read(part, row)
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"`{self.names[part]}` must be text that is not empty")
        return text

    def optional_text(self, part: str, row: int) -> str:
        return self.text(part, row) if str(self.given(part, row) or "").strip() else ""

    def fill(self, template: str, row: int) -> str:
        pieces = []
        for text, field, _, _ in string.Formatter().parse(template):
            if field and _is_blank(self._fields[field][row]):
                raise InputError(f"`{field}` is missing")
            pieces += [text, str(self._fields[field][row]) if field else ""]
        return "".join(pieces)

    def system(self, row: int) -> str:
        return self.optional_text("system", row) if "system" in self.names else ""

    def history(self, row: int) -> Messages:
        """Alpaca's earlier exchanges."""
        exchanges = from_json(self.given("history", row)) or []
        if not isinstance(exchanges, list) or not all(isinstance(x, list) and len(x) == 2 for x in exchanges):
            raise InputError(f"`{self.names['history']}` must be a list of [instruction, response] pairs")
        turns = [
            {"role": role, "content": x}
            for pair in exchanges
            for role, x in zip(("user", "assistant"), pair, strict=True)
        ]
        return read_messages(turns) if turns else []

    def tools(self, row: int) -> list[dict[str, Any]] | None:
        if "tools" not in self.names:
            return None
        try:
            value = self._value("tools", row)
            return read_tools(_parse(value) if isinstance(value, str) and value.strip() else value)
        except InputError as error:
            raise InputError(f"`{self.names['tools']}` {error}") from error

    def arguments(self, row: int) -> dict[str, Any] | None:
        value = self._value("chat_template_kwargs", row)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        try:
            arguments = _parse(value) if isinstance(value, str) else value
            if not isinstance(arguments, dict):
                raise InputError("must be an object")
        except InputError as error:
            raise InputError(f"`{self.names['chat_template_kwargs']}` {error}") from error
        return {name: argument for name, argument in arguments.items() if argument is not None} or None


def _parse(text: str) -> Any:
    """A cell's JSON, or the Python literal that pandas writes in its place."""
    value = from_json(text)
    try:
        return ast.literal_eval(text.strip()) if value is text else value
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise InputError("is not valid JSON, as json.dumps writes it") from error


def _is_blank(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _without_padding(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value

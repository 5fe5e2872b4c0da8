"""Reading rows from a file or a hub dataset."""

import contextlib
import csv
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TextIO

import pydantic
import pydantic_core

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS, MAX_ROW_DEPTH, MEGABYTE
from jaxrlhf.settings import Settings

Rows = Iterator[tuple[int, Any]]
"""Each row after its line."""


class TableConfig(Settings):
    """Where the rows are. They are read as those of `data` are."""

    path: Path | None = None
    """A .jsonl, .json, .csv, .tsv, .parquet or .txt file."""
    dataset: str | None = None
    """Instead, a dataset's hub id or folder, read with `datasets`."""
    subset: str | None = None
    """The dataset's configuration."""
    split: str = "train"
    """The dataset's split, such as `test` or `train[:1000]`."""
    revision: str | None = None
    """The dataset's branch, tag or commit."""

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either path or dataset")
        if self.path and (self.subset or self.revision or self.split != "train"):
            raise ValueError("subset, split and revision apply only to a dataset")
        return self


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    unit: str
    """What `numbers` count: lines, or rows."""
    numbers: Sequence[int]
    columns: dict[str, list[Any]]
    """With None where a row lacks the column."""

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def find(self, name: str) -> str | None:
        """The column of that name, in any case."""
        alike = (column for column in self.columns if column.strip().casefold() == name.casefold())
        return name if name in self.columns else next(alike, None)

    def column(self, name: str) -> list[Any]:
        if (found := self.find(name)) is None:
            raise InputError(f"{self.where(0)}: there is no `{name}` column, only {list(self.columns)[:20]}")
        return self.columns[found]

    def select(self, rows: Sequence[int]) -> "Table":
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return Table(self.name, self.unit, [self.numbers[row] for row in rows], columns)

    def fingerprint(self) -> str:
        """A hash of the rows, however the file spells them."""
        digest = hashlib.sha256()
        for name in sorted(self.columns, key=str.casefold):
            digest.update(json.dumps(name.casefold()).encode())
            for start in range(0, len(self), 10_000):
                digest.update(
                    json.dumps(self.columns[name][start : start + 10_000], sort_keys=True, default=str).encode()
                )
        return f"sha256:{digest.hexdigest()}"


@contextlib.contextmanager
def about_row(table: Table, row: int) -> Iterator[None]:
    """Puts the row's place before an error's message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.where(row)}: {error}") from error


def read_table(config: TableConfig, text_column: str = "prompt") -> Table:
    """A plain text file's lines become the `text_column`."""
    table = _read_dataset(config) if config.path is None else _read_file(config.path, text_column)
    if not len(table):
        raise InputError(f"{table.name} holds no rows")
    return table


def _read_file(path: Path, text_column: str) -> Table:
    readers = {
        **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
        **dict.fromkeys((".csv", ".tsv"), _delimited),
        ".json": _json,
        ".txt": lambda file: (
            (n, {text_column: line.rstrip()}) for n, line in enumerate(_lines(file), 1) if line.strip()
        ),
    }
    try:
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path)
        if path.suffix.lower() not in readers:
            raise InputError(f"{path}: the name must end in {', '.join(readers)} or .parquet")
        with path.open(encoding="utf-8-sig") as file:
            return _collect(str(path), readers[path.suffix.lower()](file))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except _BadLine as error:
        raise InputError(f"{path}, line {error.args[0]}: {error.args[1]}") from error


class _BadLine(Exception):
    pass


def _lines(file: TextIO) -> Iterator[str]:
    for line, content in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(content) > MAX_LINE_CHARACTERS:
            raise _BadLine(line, f"it is longer than the limit of {MAX_LINE_CHARACTERS // MEGABYTE} MB")
        yield content


def _check_columns(count: int, line: int) -> None:
    if count > MAX_COLUMNS:
        raise _BadLine(line, f"there are more columns than the limit of {MAX_COLUMNS:,}")


def _collect(name: str, rows: Iterable[tuple[int, Any]]) -> Table:
    lines: list[int] = []
    columns: dict[str, list[Any]] = {}
    for line, row in rows:
        if not isinstance(row, dict):
            raise _BadLine(line, 'expected an object such as {"prompt": "..."}')
        if not row.keys() <= columns.keys():
            _check_columns(len(columns.keys() | row.keys()), line)
            columns |= {column: [None] * len(lines) for column in row if column not in columns}
        for column, values in columns.items():
            values.append(row.get(column))
        lines.append(line)
    return Table(name, "line", lines, columns)


def _json_lines(file: TextIO) -> Rows:
    for line, content in enumerate(_lines(file), 1):
        try:
            if content.strip():
                yield line, pydantic_core.from_json(content)  # It shares short strings, which halves chat's memory.
        except ValueError as error:
            raise _BadLine(line, f"not one JSON object ({re.sub(r' at line .*', '', str(error))})") from error


def _json(file: TextIO) -> Rows:
    """An array of objects, or objects one after another."""
    text, decoder, between = file.read(), json.JSONDecoder(), re.compile(r"[\s,]*")
    in_array = text.lstrip().startswith("[")
    position, counted, line = text.index("[") + 1 if in_array else 0, 0, 1
    end = len(text.rstrip()) - in_array
    if in_array and text[end] != "]":
        raise _BadLine(text.count("\n", 0, end) + 1, "the array is not closed")
    while (position := next(between.finditer(text, position)).end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, position = decoder.raw_decode(text, position)
            _check_depth(row)
        except json.JSONDecodeError as error:
            raise _BadLine(error.lineno, f"not valid JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise _BadLine(
                line, f"it is nested over {MAX_ROW_DEPTH} levels deep, or holds too long a number"
            ) from error
        yield line, row


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_ROW_DEPTH:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)


def _delimited(file: TextIO) -> Rows:
    """The separator is the one that the header uses. Column names are taken in lower case."""
    lead, lines = [], _lines(file)
    for content in lines:
        lead.append("\n" if re.fullmatch(r"sep=.\n", content) else content)  # A hint that spreadsheets write.
        if lead[-1].strip(" \t\n,;"):
            break
    first = "".join(lead[-1:])
    delimiter = max("\t,;" if file.name.lower().endswith(".tsv") else ",;\t", key=first.count)
    spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")  # Otherwise a leading space is the cell's own.
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(itertools.chain(lead, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header, line = None, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if header is None:
                    header = _header(cells, line)
                else:
                    yield line, _named_cells(header, cells, line, delimiter)
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadLine(line, f"a quotation mark is out of place ({error}); inside a quoted cell, double it") from error


def _header(cells: list[str], line: int) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    named = list(filter(None, names))
    _check_columns(len(named), line)
    if twice := [name for name in named if named.count(name) > 1]:
        raise _BadLine(line, f"the header has the column {twice[0]!r} twice")
    return names


def _named_cells(header: list[str], cells: list[str], line: int, delimiter: str) -> dict[str, str]:
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        raise _BadLine(
            line, f"{len(cells)} cell(s) under a header of {len(header)}; a cell that holds {delimiter!r} needs quotes"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.read_table(file)
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{path} is not a Parquet file: {first_line(error)}") from error
    return Table(str(path), "row", range(1, len(table) + 1), table.to_pydict())


def _read_dataset(config: TableConfig) -> Table:
    import datasets

    try:
        rows = datasets.load_dataset(config.dataset, config.subset, split=config.split, revision=config.revision)
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"cannot load the dataset {config.dataset}: {first_line(error)}") from error
    return Table(f"{config.dataset} ({config.split})", "row", range(1, len(rows) + 1), rows.to_dict())

"""The rows of JSON Lines, JSON, CSV and plain text files."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import pydantic_core

from jaxrlhf.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS, MAX_ROW_DEPTH, MEGABYTE

Rows = Iterator[tuple[int, Any]]
"""Each row after its line."""

_HEADER_WITHIN_LINES = 20


class BadLine(Exception):
    """Its arguments are the line's number and what is wrong there."""


def _lines(file: TextIO) -> Iterator[str]:
    for line, content in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(content) > MAX_LINE_CHARACTERS:
            raise BadLine(line, f"it is longer than the limit of {MAX_LINE_CHARACTERS // MEGABYTE} MB")
        yield content


def _check_columns(count: int, line: int) -> None:
    if count > MAX_COLUMNS:
        raise BadLine(line, f"there are more columns than the limit of {MAX_COLUMNS:,}")


def collect(rows: Rows) -> tuple[list[int], dict[str, list[Any]]]:
    """The rows' lines, and their values by column."""
    lines: list[int] = []
    columns: dict[str, list[Any]] = {}
    for line, row in rows:
        if not isinstance(row, dict):
            raise BadLine(line, 'expected an object such as {"prompt": "..."}')
        if not row.keys() <= columns.keys():
            _check_columns(len(columns.keys() | row.keys()), line)
            columns |= {column: [None] * len(lines) for column in row if column not in columns}
        for column, values in columns.items():
            values.append(row.get(column))
        lines.append(line)
    return lines, columns


def text_lines(file: TextIO, column: str) -> Rows:
    return ((line, {column: content.rstrip()}) for line, content in enumerate(_lines(file), 1) if content.strip())


def json_lines(file: TextIO) -> Rows:
    for line, content in enumerate(_lines(file), 1):
        try:
            if content.strip():
                yield line, pydantic_core.from_json(content)  # It shares short strings, which halves chat's memory.
        except ValueError as error:
            if content.strip() in ("[", "{", "[{"):
                raise BadLine(line, "the JSON spans several lines, so the file's name must end in .json") from error
            raise BadLine(line, f"not one JSON object ({re.sub(r' at line .*', '', str(error))})") from error


def json_values(file: TextIO) -> Rows:
    """An array of objects, or objects one after another."""
    text, decoder, between = file.read(), json.JSONDecoder(), re.compile(r"[\s,]*")
    in_array = text.lstrip().startswith("[")
    position, counted, line = text.index("[") + 1 if in_array else 0, 0, 1
    end = len(text.rstrip()) - in_array
    if in_array and text[end] != "]":
        raise BadLine(text.count("\n", 0, end) + 1, "the array is not closed")
    while (position := next(between.finditer(text, position)).end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, position = decoder.raw_decode(text, position)
            _check_depth(row)
        except json.JSONDecodeError as error:
            raise BadLine(error.lineno, f"not valid JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise BadLine(line, f"it is nested over {MAX_ROW_DEPTH} levels deep, or holds too long a number") from error
        yield line, row


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_ROW_DEPTH:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)


def delimited(file: TextIO, separators: str, expected: Sequence[str]) -> Rows:
    """The separator is the one that the header uses most. Column names are taken in lower case."""
    lines = _lines(file)
    lead = _from_header(lines, expected)
    first = next((content for content in lead if content != "\n"), "")
    delimiter = max(separators, key=first.count)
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
        raise BadLine(line, f"a quotation mark is out of place ({error}); inside a quoted cell, double it") from error


def _from_header(lines: Iterator[str], expected: Sequence[str]) -> list[str]:
    """The first lines, with those above the header made blank.

    The header is the first line that names an `expected` column, so that a title above it is passed over. If none near
    the top does, it is the first line with any text.
    """
    lead = []
    for content in lines:
        is_hint = re.fullmatch(r"sep=.\n", content)  # Spreadsheets write it.
        if content.strip(" \t\n,;") and not is_hint:
            lead += [content, *itertools.islice(lines, _HEADER_WITHIN_LINES)]
            break
        lead.append("\n")
    names = {name.partition(".")[0].lower() for name in expected} | {name.lower() for name in expected}
    start, most_named, most_cells = 0, 0, 0
    for index, content in enumerate(lead):
        cells = list(filter(None, (cell.strip(' \n"').lower() for cell in re.split(r"[,;\t]", content))))
        named = len(names.intersection(cells))
        if named > most_named and len(cells) > most_cells:  # A title may be such a name itself, as "Prompt" is.
            start, most_named, most_cells = index, named, len(cells)
    return ["\n"] * start + lead[start:]


def _header(cells: list[str], line: int) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    named = list(filter(None, names))
    _check_columns(len(named), line)
    if twice := [name for name in named if named.count(name) > 1]:
        raise BadLine(line, f"the header has the column {twice[0]!r} twice")
    return names


def _named_cells(header: list[str], cells: list[str], line: int, delimiter: str) -> dict[str, str]:
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        raise BadLine(
            line, f"{len(cells)} cell(s) under a header of {len(header)}; a cell that holds {delimiter!r} needs quotes"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}

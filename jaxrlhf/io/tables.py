"""Reading rows from a file or a hub dataset."""

import contextlib
import dataclasses
import glob
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TextIO

import pydantic

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io.conversations import from_json
from jaxrlhf.io.hub import is_folder
from jaxrlhf.io.text_files import BadLine, Rows, collect, delimited, json_lines, json_values, text_lines
from jaxrlhf.settings import Settings

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


class TableConfig(Settings):
    """Where the rows are. They are read as those of `data` are."""

    path: Path | None = None
    """A .jsonl, .json, .csv, .tsv, .parquet or .txt file, a folder of shards, or a pattern such as `train-*`."""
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
    cells: Literal["json", "text", "arrow"] = "json"
    """What a cell can hold. Arrow gives every object of a column the keys of all the others, with None for them."""
    files: Sequence[str] | None = None
    """Each row's own file, if there are several."""

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        return f"{self.files[row] if self.files else self.name}, {self.unit} {self.numbers[row]}"

    def find(self, name: str) -> str | None:
        """The column of that name, in any case. For a dotted name such as `info.answer`, the column that holds it."""
        alike = (column for column in self.columns if column.strip().casefold() == name.casefold())
        if found := name if name in self.columns else next(alike, None):
            return found
        outer, _, key = name.rpartition(".")
        if outer and (found := self.find(outer)) and any(_field(x, key) is not None for x in self.column(outer)):
            return found
        return None

    def column(self, name: str) -> list[Any]:
        if (found := self.find(name)) is None:
            raise InputError(f"{self.where(0)}: there is no `{name}` column, only {list(self.columns)[:20]}")
        if found.strip().casefold() == name.strip().casefold():
            return self.columns[found]
        outer, _, key = name.rpartition(".")
        return [_field(value, key) for value in self.column(outer)]

    def select(self, rows: Sequence[int]) -> "Table":
        return dataclasses.replace(
            self,
            numbers=[self.numbers[row] for row in rows],
            columns={name: [values[row] for row in rows] for name, values in self.columns.items()},
            files=self.files and [self.files[row] for row in rows],
        )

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


def _field(value: Any, key: str) -> Any:
    """An object's field, or a list's item by its number from 0. JSON text counts as what it holds."""
    value = from_json(value)
    if isinstance(value, list) and key.isdecimal():
        return value[int(key)] if int(key) < len(value) else None
    return value.get(key) if isinstance(value, dict) else None


@contextlib.contextmanager
def about_row(table: Table, row: int) -> Iterator[None]:
    """Puts the row's place before an error's message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{table.where(row)}: {error}") from error


def read_table(config: TableConfig, expected: Sequence[str] = ("prompt",)) -> Table:
    """`expected` names columns that the rows may have, by which a CSV file's header is told from a title above it.

    A plain text file's lines become the first of them.
    """
    if config.path is None:
        table = _read_dataset(config)
    elif is_folder(config.path) or (glob.escape(str(config.path)) != str(config.path) and not config.path.exists()):
        table = _join(str(config.path), [_read_file(path, expected) for path in _shards(config.path)])
    else:
        table = _read_file(config.path, expected)
    if not len(table):
        raise InputError(f"{table.name} holds no rows")
    return table


def _shards(path: Path) -> list[Path]:
    """The files that a pattern matches, or a folder's Parquet or JSON Lines files."""
    if is_folder(path):
        names = [file.relative_to(path) for file in path.rglob("*") if _format_of(file) in (".parquet", ".jsonl")]
        names = sorted(name for name in names if not any(part.startswith((".", "_")) for part in name.parts))
        splits = {"".join(_SPLIT_NAME.findall(str(name).lower())[-1:]) or "unnamed" for name in names}
        if len(splits) > 1 or len(set(map(_format_of, names))) > 1:
            what = f"splits ({', '.join(sorted(splits))})" if len(splits) > 1 else "formats"
            raise InputError(f"{path} holds several {what}; choose its files with a pattern, such as {path}/train-*")
        files = [path / name for name in names]
    else:
        files = sorted(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
    if not files:
        raise InputError(
            f"there is no Parquet or JSON Lines file in {path}" if is_folder(path) else f"no file matches {path}"
        )
    return files


def _join(name: str, shards: list[Table]) -> Table:
    columns: dict[str, list[Any]] = {column: [] for shard in shards for column in shard.columns}
    for shard in shards:
        for column, values in columns.items():
            values += shard.columns.get(column) or [None] * len(shard)
    numbers = [number for shard in shards for number in shard.numbers]
    files = [shard.name for shard in shards for _ in shard.numbers]
    return dataclasses.replace(shards[0], name=name, numbers=numbers, columns=columns, files=files)


def _format_of(path: Path) -> str:
    """The suffix, or the one before a suffix of compression."""
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).suffix.lower()


def _read_file(path: Path, expected: Sequence[str]) -> Table:
    suffix = _format_of(path)
    readers: dict[str, Callable[[TextIO], Rows]] = {
        **dict.fromkeys((".jsonl", ".ndjson"), json_lines),
        ".csv": lambda file: delimited(file, ",;\t", expected),
        ".tsv": lambda file: delimited(file, "\t,;", expected),
        ".json": json_values,
        ".txt": lambda file: text_lines(file, expected[0]),
    }
    try:
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path)
        if suffix not in readers:
            raise InputError(f"{path}: the name must end in {', '.join(readers)}, any of those and .gz, or .parquet")
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines, columns = collect(readers[suffix](file))
        return Table(str(path), "line", lines, columns, "text" if suffix in (".csv", ".tsv") else "json")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except BadLine as error:
        raise InputError(f"{path}, line {error.args[0]}: {error.args[1]}") from error


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.read_table(file)
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{path} is not a Parquet file: {first_line(error)}") from error
    return Table(str(path), "row", range(1, len(table) + 1), table.to_pydict(), "arrow")


def _read_dataset(config: TableConfig) -> Table:
    import datasets

    try:
        rows = datasets.load_dataset(config.dataset, config.subset, split=config.split, revision=config.revision)
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"cannot load the dataset {config.dataset}: {first_line(error)}") from error
    return Table(f"{config.dataset} ({config.split})", "row", range(1, len(rows) + 1), rows.to_dict(), "arrow")

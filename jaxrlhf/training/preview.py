"""`jaxrlhf preview`: a config's rows as the model reads them, and their lengths, with no weights loaded."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from jaxrlhf.errors import InputError
from jaxrlhf.io.leftovers import Leftovers
from jaxrlhf.io.tables import Table, about_row, read_table
from jaxrlhf.training.config import RewardModelConfig, RunConfig, SFTConfig
from jaxrlhf.training.examples import ExampleReader
from jaxrlhf.training.reading import ConfigSource, read_config, read_settings
from jaxrlhf.training.record import Record
from jaxrlhf.training.samples import spread
from jaxrlhf.training.setup import Setup
from jaxrlhf.training.supervised_job import open_models

Command = Literal["train", "sft", "reward"]
_MEASURED_PROMPTS = 10_000


def preview(
    config: ConfigSource, overrides: Sequence[str] = (), *, rows: Sequence[int] = (), command: Command | None = None
) -> str:
    """What `jaxrlhf preview` prints.

    `rows` are numbered as errors number them: by line in a text file, and from 1 otherwise. The default is the first
    row that can be used. By default the `command` is `train` for a config with `rewards`, `reward` for data with
    rejected replies, and `sft` for any other.
    """
    settings = read_settings(config, overrides)
    if command == "train" or (command is None and "rewards" in settings):
        return "\n".join(_prompts(read_config(RunConfig, settings), rows))
    parsed = read_config(SFTConfig if command == "sft" else RewardModelConfig, settings)
    table = read_table(parsed.data, parsed.data.expected_columns("demonstration"))
    pairs = command == "reward" or (command is None and parsed.data.looks_like_pairs(table))
    return "\n".join(_examples(parsed, table, rows, pairs=pairs))


def _lenient[Config: (RunConfig, SFTConfig)](config: Config) -> Config:
    """The whole file is read, and rows that would stop a run are counted."""
    bad_rows = "keep" if config.data.bad_rows == "keep" else "drop"
    data = config.data.model_copy(update={"too_long": "drop", "bad_rows": bad_rows})
    return config.model_copy(update={"data": data, "eval": type(config.eval)()})


def _prompts(config: RunConfig, numbers: Sequence[int]) -> Iterator[str]:
    setup = Setup(_lenient(config), Record())
    dataset = setup.dataset
    for row in _find_rows(dataset.table, numbers, dataset.leftovers) or [0]:
        yield setup.show(row)
    measured = spread(_MEASURED_PROMPTS, len(dataset.table))
    lengths = [
        len(ids) for start in range(0, len(measured), 100) for ids in dataset.encode(measured[start : start + 100])
    ]
    yield f"`train` can use {len(dataset.table)} row(s)."
    sampled = f" (of {len(measured)} from across the file)" if len(measured) < len(dataset.table) else ""
    yield _summary(f"Tokens in a prompt{sampled}", lengths)
    yield from setup.leftover_lines()
    yield from _verdict(config, dataset.leftovers)


def _examples(config: SFTConfig, table: Table, numbers: Sequence[int], *, pairs: bool) -> Iterator[str]:
    reader = ExampleReader(table, _lenient(config).data, open_models(config, Record(), pairs=pairs)[1])
    usable, lengths, trained = [], [], []
    for row, texts, size in reader.measure(range(len(table))):
        reader.leftovers.too_long += size > reader.limit
        usable += [row] if 0 < size <= reader.limit else []
        lengths += [len(text.ids) for text in texts]
        trained += [sum(text.trained) for text in texts]
    reader.leftovers.notes = reader.layout.notes.copy()
    for row in _find_rows(table, numbers, reader.leftovers) or usable[:1]:
        with about_row(table, row):
            yield reader.show(row)
    yield f"`{'reward' if pairs else 'sft'}` can use {len(usable)} of {len(table)} row(s)."
    if lengths:
        yield _summary("Tokens in a text", lengths) + f" The limit is {reader.limit}."
    if lengths and not pairs:
        yield _summary("Trained tokens in a text", trained)
    yield from reader.leftovers.lines()
    yield from _verdict(config, reader.leftovers)


def _find_rows(table: Table, numbers: Sequence[int], leftovers: Leftovers) -> list[int]:
    """In a folder of shards a number is looked for in each file, and the first that has it is taken."""
    for number in numbers:
        if number not in table.numbers:
            cause = next((bad for bad in leftovers.bad if f", {table.unit} {number}: " in bad), None)
            raise InputError(cause or f"{table.name} has no row at {table.unit} {number}, or one that is too long")
    return [table.numbers.index(number) for number in numbers]


def _summary(title: str, lengths: Sequence[int]) -> str:
    least, median, most_rows, most = np.percentile(lengths, [0, 50, 99, 100], method="inverted_cdf")
    return f"{title}: least {least}, median {median}, 99th percentile {most_rows}, most {most}; {sum(lengths)} in all."


def _verdict(config: RunConfig | SFTConfig, leftovers: Leftovers) -> Iterator[str]:
    if leftovers.bad and config.data.bad_rows == "error":
        yield "A run would stop at the first bad row, unless data.bad_rows is drop."
    if leftovers.too_long and config.data.too_long == "error":
        yield "A run would stop at the first row that is too long, unless data.too_long is drop."

"""The tensors in a checkpoint's safetensors files, on disk or still on the hub."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pydantic
import safetensors

from jaxrlhf.errors import InputError
from jaxrlhf.io.families import Family
from jaxrlhf.io.hub import WEIGHTS_INDEX, Source
from jaxrlhf.limits import MAX_MODEL_JSON_BYTES

FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LENGTH_BYTES = 8
"""A safetensors file begins with the length of its header."""
_SAMPLE_NUMBERS = 2**18


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor of a file's header."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    file: str


def open_tensors(path: Path) -> contextlib.AbstractContextManager[safetensors.safe_open]:
    try:
        return safetensors.safe_open(path, "np")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path.name} is damaged: {error}") from error


def check_float(key: str, dtype: str) -> None:
    if dtype not in FLOAT_TYPES:
        raise InputError(f"{key} is {dtype}, and quantised weights are not supported")


class LocalTensors:
    """The tensors of files on disk. `entries` has them by their bare names."""

    def __init__(self, files: Sequence[Path], family: Family) -> None:
        self.entries: dict[str, Entry] = {}
        for path in files:
            with open_tensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    entry = Entry(key, tuple(header.get_shape()), header.get_dtype(), str(path))
                    self.entries[family.bare_name(key)] = entry

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        check_float(entry.key, entry.dtype)
        with open_tensors(Path(entry.file)) as file:  # Closing unmaps it, so that the whole file is never resident.
            return file.get_tensor(entry.key)

    def are_equal(self, first: str, second: str) -> bool:
        return np.array_equal(self.read(first), self.read(second))


class _HeaderEntry(pydantic.BaseModel):
    """The defaults stand for the header's metadata, which is no tensor."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class HubTensors:
    """The headers of a hub model's files that hold the `wanted` tensors, read without downloading the weights."""

    def __init__(self, source: Source, family: Family, wanted: Sequence[str]) -> None:
        self.entries: dict[str, Entry] = {}
        self._source = source
        self._starts: dict[str, int] = {}
        files = source.weight_names()
        if len(files) > 1:
            places = source.read_json(WEIGHTS_INDEX).get("weight_map", {})
            files = sorted({file for key, file in places.items() if family.bare_name(key) in wanted})
        for file in files:
            self._read_header(file, family)

    def _read_header(self, file: str, family: Family) -> None:
        length = int.from_bytes(self._source.read_from_hub(file, 0, _LENGTH_BYTES), "little")
        text = self._source.read_from_hub(file, _LENGTH_BYTES, min(length, MAX_MODEL_JSON_BYTES))
        try:
            header = pydantic.TypeAdapter(dict[str, _HeaderEntry]).validate_json(text)
        except ValueError as error:
            raise InputError(f"{file} is damaged") from error
        for key, stored in header.items():
            self.entries[family.bare_name(key)] = Entry(key, stored.shape, stored.dtype, file)
            self._starts[key] = _LENGTH_BYTES + length + stored.data_offsets[0]

    def are_equal(self, first: str, second: str) -> bool:
        """Judged by their first rows, since training a head changes all of its rows."""
        return np.array_equal(self._read_start(first), self._read_start(second))

    def _read_start(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        check_float(entry.key, entry.dtype)
        dtype = jnp.dtype(FLOAT_TYPES[entry.dtype])
        count = min(int(np.prod(entry.shape)), _SAMPLE_NUMBERS)
        content = self._source.read_from_hub(entry.file, self._starts[entry.key], count * dtype.itemsize)
        return np.frombuffer(content, dtype, len(content) // dtype.itemsize)

"""JSON Lines logs that follow the checkpoints."""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pydantic_core

from jaxrlhf.errors import InputError
from jaxrlhf.io.claim import key_value_store

_UPLOAD_SECONDS = 30


class StepLog:
    """Records in order of `step`."""

    def __init__(self, folder: str, name: str) -> None:
        self._path = f"{folder}/{name}"
        self._file = self._open(folder, name)
        self._last_start = 0
        self._end = 0

    def _open(self, folder: str, name: str) -> Any:
        Path(folder, name).touch()
        return Path(folder, name).open("r+b")

    def read(self, last_step: int) -> Iterator[dict[str, Any]]:
        """The records up to `last_step`. A line that a crash left unfinished ends them."""
        self._file.seek(0)
        self._end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") or b"\0" in line:
                break
            if line.strip():
                record = self._parse(line, number)
                if record["step"] > last_step:
                    break
                self._last_start = self._end
                yield record
            self._end += len(line)

    def drop_the_rest(self) -> None:
        """Drops what follows the records that `read` gave, since the run is about to repeat those steps."""
        self._file.truncate(self._end)
        self._file.seek(self._end)

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            record = pydantic_core.from_json(line)
        except ValueError:
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
            raise InputError(
                f"{self._path}, line {number}: this is not the record of a step; remove the line to resume"
            )
        return record

    def write(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            self._last_start = self._file.tell()
            self._file.write(to_json(record))
        self._file.flush()

    def replace_last(self, record: dict[str, Any]) -> None:
        """Writes over the last record, so that there is no moment at which the log lacks it."""
        self._file.seek(self._last_start)
        self._file.write(to_json(record))
        self._file.truncate()
        self._file.flush()

    def sync(self) -> None:
        """Returns once everything written would survive the loss of this machine."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class BucketLog(StepLog):
    """An object cannot be appended to, so a local copy is, and replaces it now and then in the background."""

    def _open(self, folder: str, name: str) -> Any:
        self._store, self._name = key_value_store(folder), name
        self._uploader, self._uploaded_at = ThreadPoolExecutor(1), time.monotonic()
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.write(self._store.read(name).result().value)
        return file

    def write(self, records: Iterable[dict[str, Any]]) -> None:
        super().write(records)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self._upload()

    def sync(self) -> None:
        self._upload().result()

    def close(self) -> None:
        self._uploader.shutdown()
        super().close()

    def _upload(self) -> Future[Any]:
        self._file.seek(0)
        content, self._uploaded_at = self._file.read(), time.monotonic()
        return self._uploader.submit(lambda: self._store.write(self._name, content).result())


def open_log(folder: str, name: str) -> StepLog:
    return (BucketLog if "://" in folder else StepLog)(folder, name)


def to_json(record: dict[str, Any]) -> bytes:
    """One line."""
    return json.dumps(_finite(record), ensure_ascii=False, default=str).encode(errors="replace") + b"\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""JSON Lines logs that follow the checkpoints."""

import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxrlhf.io.claim import key_value_store

_UPLOAD_SECONDS = 30


class StepLog:
    """Records in order of `step`. Opening it drops those after `resume_step`, which the run is about to repeat."""

    def __init__(self, folder: str, name: str, resume_step: int) -> None:
        self._file = self._open(folder, name)
        self._file.seek(0)
        whole = itertools.takewhile(lambda line: line.endswith(b"\n") and b"\0" not in line, self._file)
        kept = itertools.takewhile(lambda line: json.loads(line)["step"] <= resume_step, whole)
        self._file.truncate(sum(map(len, kept)))
        self._file.seek(0, os.SEEK_END)

    def _open(self, folder: str, name: str) -> Any:
        return Path(folder, name).open("a+b")

    def write(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            self._file.write(to_json(record))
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


def open_log(folder: str, name: str, resume_step: int) -> StepLog:
    return (BucketLog if "://" in folder else StepLog)(folder, name, resume_step)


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

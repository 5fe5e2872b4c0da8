"""JSON Lines logs that follow the checkpoints."""

import itertools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class StepLog:
    """Records in order of `step`. Opening it drops those after `resume_step`, which the run is about to repeat."""

    def __init__(self, path: Path, resume_step: int) -> None:
        self._file = path.open("a+b")
        self._file.seek(0)
        kept = itertools.takewhile(
            lambda line: line.endswith(b"\n") and json.loads(line)["step"] <= resume_step, self._file
        )
        self._file.truncate(sum(map(len, kept)))

    def write(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            self._file.write(
                json.dumps(_finite(record), ensure_ascii=False, default=str).encode(errors="replace") + b"\n"
            )
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity: they become null."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}

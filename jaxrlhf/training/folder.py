"""A run's `output_dir`, local or on gs://."""

import contextlib
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io import claim
from jaxrlhf.io.checkpoints import Checkpoints
from jaxrlhf.io.disk import require_space
from jaxrlhf.io.logs import StepLog, open_log, to_json
from jaxrlhf.training import record
from jaxrlhf.training.config import JobConfig
from jaxrlhf.training.trackers import open_trackers

_BEST = "best/eval.json"


class RunFolder:
    """Only the first host holds the claim and writes logs. All hosts write their parts of a checkpoint."""

    def __init__(
        self, config: JobConfig, run: record.Record, stack: contextlib.ExitStack, held: claim.Claim | None
    ) -> None:
        self._config, self._claim, self._saved_at = config, held, time.monotonic()
        self.checkpoints = Checkpoints(f"{config.output_dir}/checkpoints", config.checkpoint.keep)
        stack.callback(self.checkpoints.close)
        if self.checkpoints.latest > config.steps:
            raise InputError(
                f"{config.output_dir} is already at step {self.checkpoints.latest}, past steps ({config.steps})"
            )
        self._logs: dict[str, StepLog] = {}
        for name in ("metrics", "samples") if held else ():
            self._logs[name] = open_log(config.output_dir, f"{name}.jsonl", self.checkpoints.latest)
            stack.callback(self._logs[name].close)
        with hosts.together():
            self._trackers = open_trackers(config, run, self.checkpoints.latest, stack) if held else []

    def log(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        self.checkpoints.check()
        if self._claim:
            self._claim.check()
            self._logs["metrics"].write([{"step": step} | metrics])
            self._logs["samples"].write(sample | {"step": step} for sample in samples)
        for tracker in self._trackers:
            tracker(step, metrics)

    def best_merit(self) -> float:
        stored = claim.key_value_store(self._config.output_dir).read(_BEST).result().value
        return json.loads(stored)["merit"] if stored else -math.inf

    def note_best(self, step: int, merit: float, metrics: dict[str, Any]) -> None:
        if self._claim:
            claim.key_value_store(self._config.output_dir).write(
                _BEST, to_json({"step": step, "merit": merit} | metrics)
            ).result()

    def is_due(self, step: int) -> bool:
        """By this host's clock."""
        settings = self._config.checkpoint
        overdue = time.monotonic() - self._saved_at >= 60 * (settings.every_minutes or math.inf)
        return overdue or step % settings.every == 0 or step == self._config.steps

    def save(self, step: int, tree: PyTree) -> None:
        """Logs go first, so that no checkpoint is ever ahead of them."""
        with hosts.together():
            if self._claim:
                self._claim.renew()
            for log in self._logs.values():
                log.sync()
        self.checkpoints.save(step, tree)
        self._saved_at = time.monotonic()

    def check_space(self, checkpoint_bytes: int, export_bytes: int) -> None:
        config, done = self._config, self.checkpoints
        if "://" in config.output_dir:
            if hosts.is_first():
                require_space(tempfile.gettempdir(), export_bytes, "the model before its upload")
            return
        to_write = math.ceil(config.steps / config.checkpoint.every) - done.latest // config.checkpoint.every
        # One more than `keep` exists for a moment, since an old one goes only after the new one is whole.
        more = min(to_write, max(config.checkpoint.keep + 1 - done.count, 1)) if done.latest < config.steps else 0
        require_space(
            config.output_dir,
            more * checkpoint_bytes + (1 + config.eval.keep_best) * export_bytes,
            f"{more} checkpoint(s) and the model",
        )


@contextlib.contextmanager
def reaching(folder: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write to output_dir {folder}: {first_line(error).split(' [')[0]}") from error


@contextlib.contextmanager
def open_run_folder(config: JobConfig, run: record.Record, say: Callable[[str], None]) -> Iterator[RunFolder]:
    """Claims the folder for `run`, and rewinds its logs to its newest checkpoint."""
    folder = config.output_dir
    with contextlib.ExitStack() as stack:
        held, store = None, claim.key_value_store(folder)
        with hosts.together(), reaching(folder):
            if hosts.is_first():
                if "://" not in folder:
                    Path(folder).mkdir(parents=True, exist_ok=True)
                held = stack.enter_context(claim.claimed(folder, say))
                # Another run may have come and gone since the record was first read.
                if (stored := record.read_record(folder)) and stored.date != run.date:
                    raise InputError(f"another run has just written to {folder}")
                store.write(record.FILE, run.model_dump_json(indent=2)).result()
        token = hosts.gather(held and held.token)[0]
        with hosts.together(), reaching(folder):
            if json.loads(store.read(claim.FILE).result().value or "{}").get("token") != token:
                raise InputError(f"{folder} is not shared by all hosts: use gs:// or a shared file system")
            for content in ("", None):
                store.write(f".host-{jax.process_index()}", content).result()
        run_folder = RunFolder(config, run, stack, held)
        if held:
            store.write("config.yaml", config.to_yaml()).result()
        yield run_folder

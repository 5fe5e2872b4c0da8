"""A run's `output_dir`, local or on gs://."""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError, first_line
from jaxrlhf.io import claim
from jaxrlhf.io.checkpoints import Checkpoints
from jaxrlhf.io.disk import require_space
from jaxrlhf.io.logs import StepLog, open_log
from jaxrlhf.training import record
from jaxrlhf.training.best import BestModel
from jaxrlhf.training.config import JobConfig
from jaxrlhf.training.monitor import Monitor
from jaxrlhf.training.progress import Say
from jaxrlhf.training.trackers import Tracker, open_trackers


class RunFolder:
    """Only the first host holds the claim, writes logs and watches them. All write their parts of a checkpoint."""

    def __init__(
        self,
        config: JobConfig,
        run: record.Record,
        conditions: str | None,
        stack: contextlib.ExitStack,
        held: claim.Claim | None,
    ) -> None:
        self._config = config
        self._record = run
        self._claim = held
        self._saved_at = time.monotonic()
        self._logs: dict[str, StepLog] = {}
        self._monitor = Monitor(config)
        self._trackers: list[Tracker] = []
        self.evaluates = conditions is not None
        self.best: BestModel | None = None
        self.checkpoints = Checkpoints(f"{config.output_dir}/checkpoints", config.checkpoint.keep)
        stack.callback(self._close_checkpoints)
        with hosts.together():
            self._check_nothing_is_lost()
            if held:
                self._open_logs(stack)
                self.best = BestModel(config, conditions) if conditions and config.eval.keep_best else None
                self._trackers = open_trackers(config, run, self.checkpoints.latest, stack)

    def _check_nothing_is_lost(self) -> None:
        folder, steps, latest = self._config.output_dir, self._config.steps, self.checkpoints.latest
        if (reached := max(latest, self._record.exported)) > steps:
            raise InputError(f"{folder} is already at step {reached}, past steps ({steps})")
        if self._record.checkpointed and not latest:
            raise InputError(
                f"the checkpoints of the run in {folder} are gone, and starting again would replace its logs and any "
                "model; choose another output_dir, or delete that folder"
            )

    def _open_logs(self, stack: contextlib.ExitStack) -> None:
        """Rewinds them to the newest checkpoint, once both have been read."""
        for name in ("metrics", "samples"):
            self._logs[name] = open_log(self._config.output_dir, f"{name}.jsonl")
            stack.callback(self._logs[name].close)
            for line in self._logs[name].read(self.checkpoints.latest):
                if name == "metrics":
                    self._monitor.add(line)
        for log in self._logs.values():
            log.drop_the_rest()

    def _close_checkpoints(self) -> None:
        self.checkpoints.close()
        self._note_checkpoint()

    def _note_checkpoint(self) -> None:
        if not self._record.checkpointed and self.checkpoints.any_whole:
            self._record.checkpointed = True
            self._write_record()

    def note_export(self) -> None:
        self._record.exported = self._config.steps
        with hosts.together():
            self._write_record()

    def _write_record(self) -> None:
        if self._claim:
            self._claim.check()
            record.write_record(self._config.output_dir, self._record)

    def log(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        self.checkpoints.check()
        self._note_checkpoint()
        if self._claim:
            self._claim.check()
            self._logs["metrics"].write([{"step": step} | metrics])
            self._logs["samples"].write(sample | {"step": step} for sample in samples)
            self._monitor.add({"step": step} | metrics)

    def log_evaluation(self, step: int, metrics: dict[str, Any]) -> None:
        """Adds to the line of the latest step."""
        if self._claim and self._monitor.latest["step"] == step:
            self._logs["metrics"].replace_last(self._monitor.latest | metrics)
            self._logs["metrics"].sync()
        self.track(step, metrics)

    def lacks_evaluation(self) -> bool:
        """Whether the latest step was logged without one, as it is if the run stopped during it."""
        return "time/eval" not in self._monitor.latest

    def track(self, step: int, metrics: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker(step, metrics)

    def warn(self, say: Say) -> None:
        self._monitor.warn(say)

    def check_learning(self) -> None:
        self._monitor.check_learning()

    def is_due(self, step: int) -> bool:
        """By this host's clock."""
        settings = self._config.checkpoint
        overdue = time.monotonic() - self._saved_at >= 60 * (settings.every_minutes or math.inf)
        return overdue or step % settings.every == 0 or step == self._config.steps

    def save(self, step: int, tree: PyTree) -> None:
        """Logs go first, so that no checkpoint is ever ahead of them."""
        if step <= self.checkpoints.latest:
            return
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
def open_run_folder(config: JobConfig, run: record.Record, conditions: str | None, say: Say) -> Iterator[RunFolder]:
    """Claims the folder for `run`, and rewinds its logs to its newest checkpoint.

    `conditions` are those of the job's evaluation, if it has one.
    """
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
                record.write_record(folder, run)
        token = hosts.gather(held and held.token)[0]
        with hosts.together(), reaching(folder):
            seen = store.read(claim.FILE).result().value
            if not seen or claim.read_holder(seen, folder).token != token:
                raise InputError(f"{folder} is not shared by all hosts: use gs:// or a shared file system")
            for content in ("", None):
                store.write(f".host-{jax.process_index()}", content).result()
        run_folder = RunFolder(config, run, conditions, stack, held)
        if held:
            store.write("config.yaml", config.to_yaml()).result()
        yield run_folder

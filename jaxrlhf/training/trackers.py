"""Copies of the metrics for TensorBoard and for Weights & Biases."""

import contextlib
import hashlib
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.training.config import JobConfig, LoggingConfig
from jaxrlhf.training.record import Record

Tracker = Callable[[int, dict[str, Any]], None]
"""Takes a step and its metrics."""


def check_installed(settings: LoggingConfig) -> None:
    for name, module in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if getattr(settings, name) and not importlib.util.find_spec(module):
            raise InputError(f"logging.{name} needs {module}: install jaxrlhf with its `{name}` extra")


def open_trackers(config: JobConfig, run: Record, done: int, stack: contextlib.ExitStack) -> list[Tracker]:
    """Those that are turned on, for a run that goes on after step `done`."""
    trackers = [_tensorboard(config, done)] if config.logging.tensorboard else []
    trackers += [_wandb(config, run)] if config.logging.wandb else []
    return [stack.enter_context(tracker) for tracker in trackers]


@contextlib.contextmanager
def _tensorboard(config: JobConfig, done: int) -> Iterator[Tracker]:
    import tensorboardX

    def log(step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if value is not None:
                writer.add_scalar(name, value, step)

    # The purge hides the steps after the checkpoint, which are about to be repeated.
    # Files are named by the second, so without a suffix a quick resume would overwrite the last one.
    with tensorboardX.SummaryWriter(
        f"{config.output_dir}/tensorboard", purge_step=done + 1, flush_secs=30, filename_suffix=f".{time.time_ns()}"
    ) as writer:
        yield log


@contextlib.contextmanager
def _wandb(config: JobConfig, run: Record) -> Iterator[Tracker]:
    import wandb

    try:
        tracked = wandb.init(
            project=config.logging.wandb,
            name=config.output_dir.rpartition("/")[2],
            id=hashlib.sha256(run.date.isoformat().encode()).hexdigest()[:16],
            resume="allow",
            reinit="create_new",
            allow_val_change=True,
            config=config.to_dict(),
            dir=tempfile.gettempdir() if "://" in config.output_dir else config.output_dir,
            # The console shows prompts and responses, and W&B's metadata the command line, with any secret on it.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )
    except wandb.Error as error:
        raise InputError(f"logging.wandb: {first_line(error)}") from error
    tracked.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resumed run's does.
    try:
        yield lambda step, metrics: tracked.log({"step": step} | metrics)
    except BaseException:
        tracked.finish(exit_code=1)
        raise
    tracked.finish()

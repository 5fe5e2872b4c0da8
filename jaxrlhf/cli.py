"""The `jaxrlhf` command. Heavy imports wait until a command runs."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Annotated

import typer

from jaxrlhf.errors import InputError, Interrupted, TrainingError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG.yaml", help="The run's settings.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[dotted.key=value ...]", help="Settings that replace the file's.")
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The first host. Not needed on a TPU pod or under Slurm.")
]
HostCount = Annotated[int | None, typer.Option("--hosts", help="How many hosts join the coordinator.")]
HostIndex = Annotated[int | None, typer.Option(help="Which of them this is, from 0.")]

_EXIT_STATUS = {InputError: 2, Interrupted: 75}


@app.callback()
def main() -> None:
    """RLHF for language models in JAX and Flax."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that PyTorch is missing.
    for name in ("absl", "asyncio"):  # Orbax logs tracebacks of the errors that it also raises.
        logging.getLogger(name).disabled = True
    sys.excepthook = _unless_loop_closed


def _unless_loop_closed(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """When a save fails, each of its writes still in flight would print that Orbax's event loop is gone."""
    if str(error) != "Event loop is closed":
        sys.__excepthook__(kind, error, trace)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    coordinator: Coordinator = None,
    host_count: HostCount = None,
    host_index: HostIndex = None,
) -> None:
    """Train a model with PPO. The same command again resumes."""
    with _one_line_errors():
        import jaxrlhf

        jaxrlhf.connect(coordinator, host_count, host_index)
        from jaxrlhf import hosts

        with hosts.together():
            settings = jaxrlhf.load_config(config, overrides or ())
        jaxrlhf.train(settings)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    on: Annotated[str | None, typer.Option(help="Such as v6e-32, 8xh100 or 4x48gb. By default, this machine.")] = None,
) -> None:
    """Say how much memory each device needs for `train`, without loading weights. Exits with 1 if it does not fit."""
    with _one_line_errors():
        from jaxrlhf.training.hardware import Hardware
        from jaxrlhf.training.ppo_job import Setup
        from jaxrlhf.training.reading import load_config
        from jaxrlhf.training.record import Record

        settings, hardware = load_config(config, overrides or ()), Hardware.named(on) if on else Hardware.here()
        result = Setup(settings, Record()).plan(settings, hardware)
    typer.echo(result.describe())
    raise typer.Exit(0 if result.fits else 1)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, Interrupted, TrainingError, OSError) as error:
        text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(error))
        typer.echo(text if isinstance(error, Interrupted) else f"error: {text}", err=True)
        raise typer.Exit(_EXIT_STATUS.get(type(error), 1)) from error

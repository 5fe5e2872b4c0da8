"""The `jaxrlhf` command. Heavy imports wait until a command runs."""

import contextlib
import importlib.resources
import logging
import os
import shlex
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jaxrlhf
from jaxrlhf import exiting
from jaxrlhf.errors import InputError, Interrupted, TrainingError, printable
from jaxrlhf.stopping import listening

_EXIT_SECONDS = 10.0
"""How long a command that has ended waits for other threads, such as a reward function's stuck workers."""


class _Program(typer.Typer):
    """Calling it is running the `jaxrlhf` program, which has its process to itself."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        exiting.own_process()
        try:
            return super().__call__(*arguments, **options)
        except BaseException as ending:
            status = ending.code if isinstance(ending, SystemExit) else 1
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            exiting.exit_after(_EXIT_SECONDS, status if isinstance(status, int) else 1)
            raise


app = _Program(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG.yaml", help="The run's settings.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[dotted.key=value ...]", help="Settings that replace the file's.")
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The first host. Not needed on a TPU pod or under Slurm.")
]
HostCount = Annotated[int | None, typer.Option("--hosts", help="How many hosts join the coordinator.")]
HostIndex = Annotated[int | None, typer.Option(help="Which of them this is, from 0.")]


@app.callback()
def main() -> None:
    """RLHF for language models in JAX and Flax."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for name in ("absl", "asyncio"):  # Orbax logs tracebacks of the errors that it also raises.
        logging.getLogger(name).disabled = True
    sys.unraisablehook = _unless_loop_closed
    import tqdm

    tqdm.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, of which Python warns if the process ends at once.


def _unless_loop_closed(unraisable: Any) -> None:
    """When a save fails, each of its writes still in flight would print that Orbax's event loop is gone."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _add_training_command(name: str, function: str, settings: str, summary: str) -> None:
    @app.command(name, help=f"{summary} The same command again resumes.")
    def command(
        config: ConfigFile,
        overrides: Overrides = None,
        coordinator: Coordinator = None,
        host_count: HostCount = None,
        host_index: HostIndex = None,
    ) -> None:
        with _one_line_errors():
            from jaxrlhf.hosts import connect, together
            from jaxrlhf.runtime import prepare_process

            prepare_process()
            connect(coordinator, host_count, host_index)
            from jaxrlhf.training.reading import read_config

            with together():
                parsed = read_config(getattr(jaxrlhf, settings), config, overrides or ())
            getattr(jaxrlhf, function)(parsed)


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a starter config and its prompts: distilgpt2 learns to be positive, in about two minutes on a laptop."""
    with _one_line_errors():
        files = {
            folder / file.name: file for file in importlib.resources.files("jaxrlhf").joinpath("starter").iterdir()
        }
        if taken := [path for path in sorted(files) if path.exists(follow_symlinks=False)]:
            raise InputError(f"{taken[0]} exists; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path, file in files.items():
            path.write_bytes(file.read_bytes())
    typer.echo(f"Now run: jaxrlhf train {printable(shlex.quote(str(folder / 'sentiment.yaml')))}")


_add_training_command("sft", "sft", "SFTConfig", "Fine-tune a model on demonstrations.")
_add_training_command("reward", "train_reward_model", "RewardModelConfig", "Train a reward model on preference pairs.")
_add_training_command("train", "train", "RunConfig", "Train a model with PPO, GRPO or RLOO.")


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="A hub id or folder. By default, the run's result.")] = None,
    baseline: Annotated[str | None, typer.Option(help="By default, the model that the run started from.")] = None,
    output: Annotated[Path | None, typer.Option(help="Also write the figures and all responses here, as JSON.")] = None,
) -> None:
    """Compare two models on the held-out prompts of a `train` config, scored by its rewards."""
    with _one_line_errors():
        from jaxrlhf.io.logs import to_json
        from jaxrlhf.training import comparison

        if output:
            comparison.check_output(output)
        result = comparison.evaluate(jaxrlhf.load_config(config, overrides or ()), model, baseline, say=_note)
        typer.echo(comparison.describe(result))
        if output:
            output.write_bytes(to_json(result))


@app.command()
def preview(
    config: ConfigFile,
    overrides: Overrides = None,
    row: Annotated[
        list[int] | None, typer.Option(min=1, help="A row to show, by its line in a text file. It may be repeated.")
    ] = None,
    command: Annotated[
        Literal["train", "sft", "reward"] | None,
        typer.Option("--for", help="The command that the config is for. By default its settings and columns decide."),
    ] = None,
) -> None:
    """Show rows as the model reads them, with the trained tokens marked, and their lengths. No weights are loaded."""
    with _one_line_errors():
        typer.echo(jaxrlhf.preview(config, overrides or (), rows=row or (), command=command))


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    on: Annotated[str | None, typer.Option(help="Such as v6e-32, 8xh100 or 4x48gb. By default, this machine.")] = None,
) -> None:
    """Say how much memory each device needs for `train`, without loading weights. Exits with 1 if it does not fit."""
    with _one_line_errors():
        from jaxrlhf.training.hardware import Hardware
        from jaxrlhf.training.reading import load_config
        from jaxrlhf.training.record import Record
        from jaxrlhf.training.setup import Setup

        settings, hardware = load_config(config, overrides or ()), Hardware.named(on) if on else Hardware.here()
        setup = Setup(settings, Record())
        _note(setup.introduction())
        result = setup.plan(settings, hardware)
    typer.echo(result.describe())
    raise typer.Exit(0 if result.fits else 1)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A hub id, a model's folder or a run's folder.")],
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT...")],
    chat: Annotated[
        bool | None,
        typer.Option(help="Send it as the user's message. By default as in the run, or if the model has a template."),
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Responses to each prompt.")] = 1,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: Annotated[int | None, typer.Option(help="1 is greedy.")] = None,
    top_p: float | None = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
) -> None:
    """Print a model's responses to some prompts."""
    with _one_line_errors():
        sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        responses = jaxrlhf.generate(model, prompts, chat=chat, samples=samples, seed=seed, say=_note, **sampling)
    for index, response in enumerate(responses):
        typer.secho(f"> {printable(prompts[index // samples])}", bold=True)
        typer.echo(printable(response, prose=True) + "\n")


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Output folders, finished or not.")],
    output: Annotated[
        str | None, typer.Option(help="By default report.html, in the run's folder or, for several, here.")
    ] = None,
) -> None:
    """Write one self-contained page of curves, samples and warnings, comparing the runs if there are several."""
    with _one_line_errors():
        typer.echo(f"The report is in {printable(jaxrlhf.write_report(runs, output))}")


def _note(text: str) -> None:
    """On the standard error, so that a command's result can be piped by itself."""
    typer.echo(text, err=True)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        with listening():
            yield
    except KeyboardInterrupt:
        raise typer.Exit(exiting.report(Interrupted("stopped by SIGINT"))) from None
    except (InputError, Interrupted, TrainingError, OSError) as error:
        raise typer.Exit(exiting.report(error)) from error

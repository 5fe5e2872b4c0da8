"""The `jaxrlhf` command. Heavy imports wait until a command runs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from jaxrlhf.errors import InputError, TrainingError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG.yaml", help="The run's settings.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[dotted.key=value ...]", help="Settings that replace the file's.")
]


@app.callback()
def main() -> None:
    """RLHF for language models in JAX and Flax."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would warn that PyTorch is missing.


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model with PPO. The same command again resumes."""
    with _one_line_errors():
        from jaxrlhf.training import loop
        from jaxrlhf.training.config import load_config

        loop.train(load_config(config, overrides or ()))


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, TrainingError, OSError) as error:
        text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(error))
        typer.echo(f"error: {text}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from error

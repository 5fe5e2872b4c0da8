"""Finding users' code by name, and reporting its failures."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrlhf.errors import InputError, Interrupted, first_line


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns an exception in users' code into one line that says where it was."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        ours = (
            str(Path(__file__).parents[1]),
            str(Path(contextlib.__file__).parent / "asyncio"),
            contextlib.__file__,
            "<frozen",
        )
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f"{what} raised {type(error).__name__}: {first_line(error)}{place}") from error


class Importer:
    """Finds `file.py:name` and `module:name`. A file runs once, however many of its functions are used."""

    def __init__(self) -> None:
        self._load_file = functools.cache(_load_file)

    def __call__(self, reference: str | Callable[..., Any]) -> Callable[..., Any]:
        if callable(reference):
            return reference
        place, _, name = reference.rpartition(":")
        if not place or not name:
            raise InputError(f"the reward function {reference!r} must be written file.py:name or module:name")
        if place.endswith(".py") and not Path(place).is_file():
            raise InputError(f"the reward file {place} does not exist")
        with blame(f"importing {place}"):
            module = self._load_file(Path(place)) if place.endswith(".py") else _load_module(place)
        if not callable(function := getattr(module, name, None)):
            raise InputError(f"{place} has no function {name!r}")
        return function


def _load_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    _make_importable(path.absolute().parent)
    spec = importlib.util.spec_from_file_location(f"jaxrlhf_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    """Last on the path, so that a user's file cannot shadow a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

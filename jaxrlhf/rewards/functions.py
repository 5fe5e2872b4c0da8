"""Users' own reward functions: importing and calling them."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from jaxrlhf.errors import InputError, first_line
from jaxrlhf.rewards.completions import Completions, Reward

_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns an exception in users' code into one line that says where it was."""
    try:
        yield
    except Exception as error:
        ours = (str(Path(__file__).parents[1]), "<frozen")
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


def python_reward(function: Callable[..., Any], name: str, columns: Collection[str]) -> Reward:
    """Calls `function` by keyword, as TRL's GRPO does, with those arguments that it takes."""
    if clash := set(columns) & set(_SUPPLIED):
        raise InputError(
            f"rename the data's column {min(clash)!r}: reward functions already get an argument of that name"
        )
    offered = (*_SUPPLIED, *columns)
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = [key for key in offered if takes_all or key in parameters]
    try:
        inspect.signature(function).bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise InputError(f"reward {name}: {error}; it is called by keyword, with {', '.join(offered)}") from error

    def reward(batch: Completions) -> Sequence[Any]:
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(batch.prompts, batch.texts, strict=True)
        ]
        data = dict(batch.columns, prompts=batch.prompts, completions=completions, completion_ids=batch.ids)
        # Copies, row by row, so that a function which edits its arguments cannot change the data or a sibling.
        arguments = {key: [copy.deepcopy(x) for x in values] for key, values in data.items() if key in wanted}
        arguments |= {key: getattr(batch, key) for key in wanted if key not in data}
        with blame(f"reward {name}"):
            return function(**arguments)

    return reward


def jax_reward(function: Callable[..., Any], name: str) -> Reward:
    compiled = jax.jit(function)

    def reward(batch: Completions) -> Sequence[Any]:
        with blame(f"reward {name}"):
            return compiled(batch.rollout)

    return reward

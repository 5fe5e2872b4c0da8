"""Telling whether a function that a user passed in is still the same one."""

import contextlib
import enum
import functools
import hashlib
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

NAME = "()"
"""The key of a callable's or an object's own name. No argument can be called so."""
_MAX_DEPTH = 16


class StaticFunction:
    """Any callable as a static argument of `jax.jit`.

    JAX knows a static argument by its hash, which a dataclass lacks, and which misses a change to an object's fields.
    Two of these are equal only if they wrap the same callable with the same values in it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._values = repr(_describe(function, _fields))

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __hash__(self) -> int:
        return hash(self._values)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticFunction):
            return NotImplemented
        # Comparing objects by `==` could compare their arrays, but a bound method is a new object each time.
        same = self.function is other.function or (inspect.ismethod(self.function) and self.function == other.function)
        return same and self._values == other._values


def describe_callable(function: Any) -> Any:
    """Its name and the arguments that it was built with, in JSON's types, and the same in every process.

    Those are the arguments of a `functools.partial`, of an object's constructor, or of the function that returned a
    closure. Code does not count, so that it can be mended, nor does what an object notes while it works.
    """
    return _describe(function, _arguments)


def _describe(root: Any, contents: Callable[[Any], Mapping[str, Any]]) -> Any:
    visited: dict[int, Any] = {}

    def describe(value: Any, depth: int) -> Any:
        match value:
            case None | bool() | str():
                return value
            case numbers.Number() | PurePath() | enum.Enum() | re.Pattern():
                return str(value)
            case np.ndarray() | jax.Array() if not isinstance(value, jax.core.Tracer):
                return _describe_array(value)
            case _ if inspect.ismodule(value) or inspect.isclass(value):
                return value.__name__
            case _ if depth > _MAX_DEPTH:
                return None
            case Mapping():
                return {str(key): describe(item, depth + 1) for key, item in value.items()}
            case list() | tuple():
                return [describe(item, depth + 1) for item in value]
            case set() | frozenset():
                return sorted((describe(item, depth + 1) for item in value), key=repr)
            case functools.partial():
                given = {str(index): item for index, item in enumerate(value.args)} | value.keywords
                return {NAME: describe(value.func, depth + 1)} | describe(given, depth)
            case _ if inspect.ismethod(value):
                return describe({"self": value.__self__}, depth) | {NAME: value.__name__}
        name = {NAME: str(getattr(value, "__qualname__", type(value).__name__))}
        if id(value) in visited:
            return name
        visited[id(value)] = value
        return name | describe(contents(value), depth)

    return describe(root, 0)


def _describe_array(array: Any) -> str:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return str(array.item()) if array.size == 1 else f"sha256:{hashlib.sha256(np.asarray(array).tobytes()).hexdigest()}"


def _fields(value: Any) -> Mapping[str, Any]:
    """All that an object holds. A function holds nothing: what it closes over is constant, as always in JAX."""
    if inspect.isroutine(value):
        return {}
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {name: getattr(value, name, None) for name in names if not name.startswith("__")}


def _arguments(value: Any) -> Mapping[str, Any]:
    if callable(value) and hasattr(value, "__wrapped__"):  # A decorator is part of the code.
        return _arguments(inspect.unwrap(value))
    if not inspect.isfunction(value):
        parameters = _parameters(type(value).__init__)
        return {name: item for name, item in _fields(value).items() if name.lstrip("_") in parameters}
    factory = value.__globals__.get(value.__code__.co_qualname.partition(".<locals>")[0])
    arguments = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if name in _parameters(factory) or _holds_functions(cell.cell_contents):
                arguments[name] = cell.cell_contents
    return arguments


def _parameters(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()


def _holds_functions(value: Any) -> bool:
    """As the closures of `optax.chain` do."""
    return isinstance(value, tuple) and bool(value) and all(map(inspect.isfunction, value))

"""The settings of one part of the reward."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from jaxrlhf.settings import Settings

_MODEL_ONLY = ("label", "output", "append_eos", "truncate")


class RewardConfig(Settings):
    model: str | None = None
    """A sequence classifier's hub id or folder."""
    function: str | Callable[..., Any] | None = None
    """A Python function of text, as `file.py:name` or `module:name`."""
    jax_function: str | Callable[..., Any] | None = None
    """A pure JAX function of the `Rollout`, named in the same way. It is compiled and runs on the devices."""
    weight: float = 1.0
    """This part's factor in the sum."""
    name: str | None = None
    """It is logged as `reward/<name>`. By default, the function's or the model's own name."""
    label: int | str | None = None
    """The classifier's output to use, by name or index. Needed if it has several."""
    output: Literal["logit", "probability"] = "logit"
    """The label's logit, or its probability."""
    append_eos: bool = False
    """End even an unfinished response with EOS or the template's end of turn, in the reward model's input alone."""
    truncate: Literal["start", "end"] | None = None
    """Where to cut input that exceeds the reward model's context. By default that is an error."""

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.model, self.function, self.jax_function)) != 1:
            raise ValueError("give exactly one of model, function and jax_function")
        for key in _MODEL_ONLY:
            if self.model is None and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} applies only to a reward model")
        return self

    @pydantic.field_serializer("function", "jax_function")
    def _by_name(self, function: Any) -> str | None:
        return f"{function.__module__}:{self.own_name}" if callable(function) else function

    @property
    def own_name(self) -> str:
        function = self.function or self.jax_function
        if callable(function):
            function = getattr(function, "func", function)  # functools.partial
            return getattr(function, "__name__", type(function).__name__)
        return function.rpartition(":")[2] if function else Path(str(self.model)).name

"""The settings of one part of the reward."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from jaxrlhf.limits import MAX_INTEGER, MAX_RETRIES
from jaxrlhf.redaction import redact
from jaxrlhf.settings import Settings

_KINDS = ("model", "function", "builtin", "jax_function")
_ONLY_FOR = {
    ("model",): ("revision", "label", "output", "input", "append_eos", "truncate"),
    ("function",): ("rows_per_call", "retries", "concurrency"),
    ("function", "builtin"): ("arguments", "timeout"),
}
PATIENCE = ("timeout", "retries", "concurrency")
"""Settings that change no score."""


class RewardConfig(Settings):
    model: str | None = None
    """A sequence classifier's hub id or folder."""
    function: str | Callable[..., Any] | None = None
    """A Python function of text, plain or async, as `file.py:name` or `module:name`."""
    builtin: Literal["numeric_answer", "regex", "length", "chrf", "bleu"] | None = None
    """A reward that comes with jaxrlhf."""
    jax_function: str | Callable[..., Any] | None = None
    """A pure JAX function of the `Rollout`, named as `function` is. It is compiled and runs on the devices."""
    weight: float = 1.0
    """This part's factor in the sum."""
    name: str | None = None
    """It is logged as `reward/<name>`. By default, the function's or the model's own name."""
    arguments: dict[str, Any] = Field(default={}, repr=False)
    """Further keyword arguments of a function or a built-in reward. `${NAME}` in a text reads the environment."""
    rows_per_call: int | None = Field(None, ge=1)
    """Call a function on this many responses at a time. By default, on all of a host's."""
    timeout: float | None = Field(600.0, gt=0, le=MAX_INTEGER)
    """Seconds for one call of a function or a built-in reward; null is no limit."""
    retries: int = Field(2, ge=0, le=MAX_RETRIES)
    """Further tries after an async call fails or times out. After the last, the run saves and stops."""
    concurrency: int = Field(16, ge=1)
    """The most calls of an async function in flight on a host."""
    revision: str | None = None
    """The reward model's branch, tag or commit."""
    label: int | str | None = None
    """The classifier's output to use, by name or index. Needed if it has several."""
    output: Literal["logit", "probability"] = "logit"
    """The label's logit, or its probability."""
    input: Literal["template", "concatenation", "pair", "completion"] | None = None
    """What the reward model reads. By default its chat template if it has one, else the concatenation."""
    append_eos: bool = True
    """End even an unfinished response with EOS or the template's end of turn, in the reward model's input alone, since
    that is the token at which it was trained to score."""
    truncate: Literal["start", "end"] | None = None
    """Where to cut input that exceeds the reward model's context. By default a prompt that leaves no room for a
    response is an error, and a response that still proves too long is cut from the start."""

    @pydantic.model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        for users, keys in _ONLY_FOR.items():
            for key in () if kinds[0] in users else keys:
                value = getattr(self, key)
                if value is not False and value != type(self).model_fields[key].default:
                    raise ValueError(f"{key} applies only to a {' or '.join(users)}")
        return self

    @pydantic.field_serializer("function", "jax_function")
    def _by_name(self, function: Any) -> str | None:
        return f"{getattr(function, '__module__', None)}:{self.own_name}" if callable(function) else function

    @pydantic.field_serializer("arguments", mode="wrap")
    def _without_secrets(self, arguments: dict[str, Any], serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        return redact(serialize(arguments))

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def own_name(self) -> str:
        function = self.function or self.jax_function or self.builtin
        if callable(function):
            function = getattr(function, "func", function)  # functools.partial
            return getattr(function, "__name__", type(function).__name__)
        return function.rpartition(":")[2] if function else Path(str(self.model)).name

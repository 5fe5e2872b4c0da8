"""The base class of every group of settings."""

from typing import Any

import pydantic

from jaxrlhf.limits import MAX_INTEGER


class Settings(pydantic.BaseModel):
    """Immutable and hashable, so that it can be a static argument of `jax.jit`. Unknown keys are errors."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("this is not a true-or-false setting")
        return value

    @pydantic.field_validator("*")
    @classmethod
    def _integers_fit_the_devices(cls, value: Any) -> Any:
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise ValueError(f"the limit is {MAX_INTEGER:,}")
        return value

"""The base class of every group of settings."""

from typing import Any

import pydantic


class Settings(pydantic.BaseModel):
    """Immutable and hashable, so that it can be a static argument of `jax.jit`. Unknown keys are errors."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("this is not a true-or-false setting")
        return value

"""The settings of sampling."""

from typing import Self

import pydantic

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.ops.head import Bans
from jaxrlhf.settings import Settings


class SamplingConfig(Settings):
    max_new_tokens: int = pydantic.Field(64, ge=1)
    """The most tokens in a response, its stop token included."""
    min_new_tokens: int = pydantic.Field(0, ge=0)
    """Stop tokens are banned until a response has this many tokens."""
    temperature: float = pydantic.Field(1.0, gt=0)
    """Divides the logits of policy and reference alike."""
    top_k: int | None = pydantic.Field(None, ge=1)
    """Draw from the k likeliest ids only."""
    top_p: float | None = pydantic.Field(None, gt=0, le=1)
    """Draw from the fewest ids that hold this much probability: at most `top_k` of them, or else 1,024."""

    @pydantic.field_validator("top_p")
    @classmethod
    def _everything_is_no_cut(cls, top_p: float | None) -> float | None:
        return None if top_p == 1 else top_p

    @pydantic.model_validator(mode="after")
    def _lengths_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens {self.min_new_tokens} is above max_new_tokens {self.max_new_tokens}")
        return self

    def bans(self, architecture: Architecture) -> Bans:
        padding = range(architecture.vocab_size, architecture.table_size)
        return Bans((*architecture.unused_ids, *padding), architecture.stop_ids, self.min_new_tokens)

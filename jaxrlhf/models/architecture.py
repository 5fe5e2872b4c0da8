"""Everything about a model but its weights."""

import dataclasses
import math
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A transformer's shape and vocabulary. Hashable, so that it can be a static argument of `jax.jit`."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    """The most tokens that one sequence can have."""
    causal: bool = True
    """A decoder, with norms before its sublayers; otherwise an encoder, with norms after them."""
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    activation: str = "gelu_new"
    gated_mlp: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    rope_theta: float | None = None
    """The base of rotary positions; None for learned ones."""
    tied: bool = True
    """Whether the output head is the embedding table."""
    labels: tuple[str, ...] = ()
    """A classifier's outputs; empty for a language model."""
    stop_ids: tuple[int, ...] = ()
    unused_ids: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """Ids below `vocab_size` that the tokenizer lacks."""

    @property
    def table_size(self) -> int:
        """The rows of an embedding table: padded so that any usual mesh, and the sampler's blocks, divide it."""
        return 128 * math.ceil(self.vocab_size / 128)

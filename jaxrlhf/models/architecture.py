"""Everything about a model but its weights."""

import dataclasses
import math
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary positions."""

    theta: float
    fraction: float = 1.0
    """The share of each head's features that turn."""
    slowdown: float = 1.0
    """Divides the frequencies, to stretch the context."""
    ramp: tuple[float, float] | None = None
    """Llama 3's scaling, in turns per token: the slowdown is whole below the first, and gone above the second."""


@dataclasses.dataclass(frozen=True)
class LayerKind:
    rope: Rope | None = None
    window: int | None = None
    """A token sees this many tokens at most, itself included."""


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A transformer's shape and vocabulary. Hashable, so that it can be a static argument of `jax.jit`.

    The defaults are GPT-2's.
    """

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
    learned_positions: bool = True
    first_position: int = 0
    """The row of the position table that the first token uses."""
    token_types: int = 0
    pattern: tuple[LayerKind, ...] = dataclasses.field(default=(LayerKind(),), repr=False)
    """The layers' kinds, repeated as often as needed."""
    norm: Literal["layer", "rms", "rms_plus_one"] = "layer"
    norm_epsilon: float = 1e-5
    query_key_norm: bool = False
    output_norms: bool = False
    """Whether a decoder's sublayers have a norm after them too."""
    parallel_residual: bool = False
    """Whether attention and MLP both read the layer's input."""
    activation: str = "gelu_new"
    gated_mlp: bool = False
    query_key_value_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    """By default 1 / sqrt(head_size)."""
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    tied: bool = True
    """Whether the output head is the embedding table."""
    labels: tuple[str, ...] = ()
    """A classifier's outputs; empty for a language model."""
    pooler_activation: str = "tanh"
    stop_ids: tuple[int, ...] = ()
    unused_ids: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """Ids below `vocab_size` that the tokenizer lacks."""
    fused_attention: bool = True
    """Whether an accelerator's attention kernel may be used."""

    @property
    def table_size(self) -> int:
        """The rows of an embedding table: padded so that any usual mesh, and the sampler's blocks, divide it."""
        return 128 * math.ceil(self.vocab_size / 128)

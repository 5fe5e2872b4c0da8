"""The sublayers that the decoder and the encoder share."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.attention import KeyValues, Prefix, attend
from jaxrlhf.ops.head import matmul_precision
from jaxrlhf.sharding import constrain

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
"""By their names in transformers."""

INITIALIZER = nn.initializers.normal(0.02)


def dense(x: Array, features: int, bias: bool, name: str) -> Array:
    return nn.Dense(features, bias, precision=matmul_precision(x.dtype), kernel_init=INITIALIZER, name=name)(x)


def norm(x: Array, architecture: Architecture, name: str) -> Array:
    if architecture.norm == "rms":
        return nn.RMSNorm(architecture.norm_epsilon, name=name)(x)
    return nn.LayerNorm(architecture.norm_epsilon, use_fast_variance=False, name=name)(x)


def add_residual(x: Array, branch: Array) -> Array:
    # XLA's CPU backend would otherwise redo the sum of all earlier branches inside every fusion that reads it.
    return jax.lax.optimization_barrier(x + branch) if jax.default_backend() == "cpu" else x + branch


def embed(tokens: Array, positions: Array, architecture: Architecture) -> Float[Array, "batch time embed"]:
    table = functools.partial(nn.Embed, features=architecture.hidden_size, embedding_init=INITIALIZER)
    x = table(architecture.table_size, name="tokens")(tokens)
    if architecture.rope_theta is None:
        x += table(architecture.context, name="positions")(positions)
    return constrain(x, "batch")


def rotate(x: Float[Array, "batch heads time size"], positions: Int[Array, "batch time"], theta: float) -> Array:
    """Rotary positions, pairing feature i with i + size / 2 as transformers' checkpoints do."""
    size = x.shape[-1]
    angles = positions[:, None, :, None] * (1 / theta ** (jnp.arange(0, size, 2, jnp.float32) / size))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Attention(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time embed"], positions: Array, segments: Array, prefixes: Sequence[Prefix] = ()
    ) -> tuple[Float[Array, "batch time embed"], KeyValues]:
        shape = self.architecture
        batch, time, _ = x.shape

        def project(name: str, heads: int) -> Array:
            flat = dense(x, heads * shape.head_size, shape.attention_bias, name)
            return constrain(flat.reshape(batch, time, heads, -1).swapaxes(1, 2), "batch", "heads")

        queries = project("query", shape.heads)
        keys, values = project("key", shape.kv_heads), project("value", shape.kv_heads)
        if shape.rope_theta is not None:
            queries, keys = rotate(queries, positions, shape.rope_theta), rotate(keys, positions, shape.rope_theta)
        own = KeyValues(keys, values)
        mixed = attend(queries, own, segments, prefixes, causal=shape.causal).swapaxes(1, 2).reshape(batch, time, -1)
        return constrain(dense(mixed, shape.hidden_size, shape.attention_bias, "output"), "batch"), own


class MLP(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Float[Array, "batch time embed"]) -> Float[Array, "batch time embed"]:
        shape, activation = self.architecture, ACTIVATIONS[self.architecture.activation]

        def widen(name: str) -> Array:
            return constrain(dense(x, shape.mlp_size, shape.mlp_bias, name), "batch", None, "mlp")

        wide = activation(widen("gate")) * widen("up") if shape.gated_mlp else activation(widen("up"))
        return constrain(dense(wide, shape.hidden_size, shape.mlp_bias, "down"), "batch")

"""The sublayers that the decoder and the encoder share."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrlhf.models.architecture import Architecture, LayerKind, Rope
from jaxrlhf.models.attention import KeyValues, Prefix, attend
from jaxrlhf.models.kernels import AttentionRule
from jaxrlhf.models.layout import Inputs
from jaxrlhf.ops.product import matmul_precision, product
from jaxrlhf.sharding import constrain, platform

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}
"""By their names in transformers."""

INITIALIZER = nn.initializers.normal(0.02)
PRODUCT = "product"
"""The name, for a checkpoint policy, of every linear layer's output."""


class Linear(nn.Dense):
    """Adds x A B if its weights include a low-rank pair."""

    def __call__(self, inputs: Array) -> Array:
        outputs = super().__call__(inputs)
        if not self.has_variable("params", "lora_a"):
            return outputs
        dot = functools.partial(jnp.dot, precision=self.precision)
        return outputs + functools.reduce(dot, [self.get_variable("params", f"lora_{x}") for x in "ab"], inputs)


class RMSNormPlusOne(nn.Module):
    """Gemma's: the stored scale is the difference from 1, and is added to it in float32."""

    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = 1 + self.param("scale", nn.initializers.zeros, x.shape[-1:]).astype(jnp.float32)
        return (nn.RMSNorm(self.epsilon, use_scale=False)(x.astype(jnp.float32)) * scale).astype(x.dtype)


def dense(x: Array, features: int, bias: bool, name: str) -> Array:
    on_cpu = (lambda x, kernel, *_, **__: product(x, kernel)) if platform() == "cpu" else None
    layer = Linear(
        features, bias, precision=matmul_precision(x.dtype), kernel_init=INITIALIZER, dot_general=on_cpu, name=name
    )
    return checkpoint_name(layer(x), PRODUCT)


def norm(x: Array, architecture: Architecture, name: str) -> Array:
    if architecture.norm == "layer":
        return nn.LayerNorm(architecture.norm_epsilon, use_fast_variance=False, name=name)(x)
    return (nn.RMSNorm if architecture.norm == "rms" else RMSNormPlusOne)(architecture.norm_epsilon, name=name)(x)


def add_residual(x: Array, branch: Array) -> Array:
    # XLA's CPU backend would otherwise redo the sum of all earlier branches inside every fusion that reads it.
    return jax.lax.optimization_barrier(x + branch) if platform() == "cpu" else x + branch


def embed(inputs: Inputs, shape: Architecture) -> Float[Array, "batch time embed"]:
    table = functools.partial(nn.Embed, features=shape.hidden_size, embedding_init=INITIALIZER)
    x = table(shape.table_size, name="tokens")(inputs.tokens) * shape.embedding_scale
    if shape.learned_positions:
        x += table(shape.first_position + shape.context, name="positions")(shape.first_position + inputs.positions)
    if shape.token_types:
        x += table(shape.token_types, name="types")(
            jnp.zeros_like(inputs.tokens) if inputs.types is None else inputs.types
        )
    return constrain(x, "batch")


def rotate(x: Float[Array, "batch heads time size"], positions: Int[Array, "batch time"], rope: Rope) -> Array:
    """Rotary positions, pairing feature i with i + size / 2 as transformers' checkpoints do."""
    size = int(x.shape[-1] * rope.fraction)
    speeds = rope.theta ** -(np.arange(0, size, 2) / size)
    kept = np.interp(speeds / (2 * math.pi), rope.ramp, (0, 1)) if rope.ramp else 0
    angles = positions[:, None, :, None] * (speeds * (kept + (1 - kept) / rope.slowdown)).astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x, [size // 2, size], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(x.dtype)


class Attention(nn.Module):
    architecture: Architecture
    kind: LayerKind = LayerKind()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time embed"], inputs: Inputs, prefixes: Sequence[Prefix] = ()
    ) -> tuple[Float[Array, "batch time embed"], KeyValues]:
        shape, rope = self.architecture, self.kind.rope
        batch, time, _ = x.shape

        def project(name: str, heads: int) -> Array:
            flat = dense(x, heads * shape.head_size, shape.query_key_value_bias, name)
            return constrain(flat.reshape(batch, time, heads, -1).swapaxes(1, 2), "batch", "heads")

        queries = project("query", shape.heads)
        keys, values = project("key", shape.kv_heads), project("value", shape.kv_heads)
        if shape.query_key_norm:
            queries, keys = norm(queries, shape, "query_norm"), norm(keys, shape, "key_norm")
        if rope:
            queries, keys = rotate(queries, inputs.positions, rope), rotate(keys, inputs.positions, rope)
        own, scale = KeyValues(keys, values), shape.attention_scale or shape.head_size**-0.5
        rule = AttentionRule(scale, shape.causal, self.kind.window, shape.attention_softcap)
        mixed = attend(queries, own, inputs, prefixes, rule, fused=shape.fused_attention)
        output = dense(
            mixed.swapaxes(1, 2).reshape(batch, time, -1), shape.hidden_size, shape.attention_output_bias, "output"
        )
        return constrain(output, "batch"), own


class MLP(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Float[Array, "batch time embed"]) -> Float[Array, "batch time embed"]:
        shape, activation = self.architecture, ACTIVATIONS[self.architecture.activation]

        def widen(name: str) -> Array:
            return constrain(dense(x, shape.mlp_size, shape.mlp_bias, name), "batch", None, "mlp")

        wide = activation(widen("gate")) * widen("up") if shape.gated_mlp else activation(widen("up"))
        return constrain(dense(wide, shape.hidden_size, shape.mlp_bias, "down"), "batch")

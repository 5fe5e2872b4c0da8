"""Attention within segments, and over prefixes that several rows may share."""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from jaxrlhf.models.kernels import AttentionRule, Heads, choose_kernel, run_kernel, visibility
from jaxrlhf.models.layout import Inputs
from jaxrlhf.ops.product import matmul_precision


class KeyValues(NamedTuple):
    keys: Float[Array, "rows kv_heads time size"]
    values: Float[Array, "rows kv_heads time size"]


class Prefix(NamedTuple):
    """Earlier tokens that every query may see: a prompt, or the cache.

    With fewer rows than the batch, each is shared by that many consecutive rows of the batch, without a copy.
    """

    key_values: KeyValues
    mask: Bool[Array, "rows time"]
    positions: Int[Array, "rows time"]


def attend(
    queries: Heads,
    own: KeyValues,
    inputs: Inputs,
    prefixes: Sequence[Prefix],
    rule: AttentionRule,
    *,
    fused: bool = True,
) -> Heads:
    """softmax(scale q . k) v, over the prefixes and over the tokens of q's segment that `rule` lets it see.

    With `fused`, an accelerator's kernel computes it if there is one for this input; otherwise XLA does.
    """
    batch, heads, time, size = queries.shape
    kv_heads = own.keys.shape[1]
    chex.assert_shape([own.keys, own.values], (batch, kv_heads, time, size))
    chex.assert_shape(inputs.positions, (batch, time))
    if fused and not prefixes and (kernel := choose_kernel(queries, rule)):
        return run_kernel(kernel, queries, own.keys, own.values, inputs, rule)
    precision = matmul_precision(queries.dtype)

    def product(x: Array, source: Array, axis: int, dtype: DTypeLike) -> Array:
        """[batch, heads, time, n] . [rows, kv_heads, ...] over its `axis`. `einsum` would transpose the result."""
        grouped = x.reshape(len(source), -1, kv_heads, heads // kv_heads, time, x.shape[-1])
        result = jax.lax.dot_general(grouped, source, (((5,), (axis,)), ((0, 2), (0, 1))), precision, dtype)
        return result.swapaxes(1, 2).reshape(batch, heads, time, -1)

    def score(keys: Array, visible: Array) -> Array:
        scores = rule.scale * product(queries, keys, 3, jnp.float32)
        if rule.softcap:
            scores = rule.softcap * jnp.tanh(scores / rule.softcap)
        return jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min)

    sources = [(prefix.key_values, _visible_prefix(prefix, inputs.positions, rule)) for prefix in prefixes]
    sources.append((own, visibility(inputs, rule)))
    scores = [score(source.keys, visible) for source, visible in sources]
    weights = jax.lax.split(jax.nn.softmax(jnp.concatenate(scores, -1)), [part.shape[-1] for part in scores], 3)
    first, *rest = (
        product(part.astype(queries.dtype), source.values, 2, queries.dtype)
        for part, (source, _) in zip(weights, sources, strict=True)
    )
    return sum(rest, first)


def _visible_prefix(prefix: Prefix, positions: Array, rule: AttentionRule) -> Bool[Array, "batch #time prefix"]:
    mask, earlier = (jnp.repeat(x, len(positions) // len(x), 0)[:, None] for x in (prefix.mask, prefix.positions))
    return mask & (positions[:, :, None] - earlier < rule.window) if rule.window else mask

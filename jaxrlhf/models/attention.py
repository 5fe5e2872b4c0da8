"""Attention within segments, and over prefixes that several rows may share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrlhf.ops.head import matmul_precision


class KeyValues(NamedTuple):
    keys: Float[Array, "rows kv_heads time size"]
    values: Float[Array, "rows kv_heads time size"]


class Prefix(NamedTuple):
    """Earlier tokens that every query may see: a prompt, or the cache.

    With fewer rows than the batch, each is shared by that many consecutive rows of the batch, without a copy.
    """

    key_values: KeyValues
    mask: Bool[Array, "rows time"]


def attend(
    queries: Float[Array, "batch heads time size"],
    own: KeyValues,
    segments: Int[Array, "batch time"],
    prefixes: Sequence[Prefix] = (),
    *,
    causal: bool,
) -> Float[Array, "batch heads time size"]:
    """softmax(q . k / sqrt(size)) v, over the prefixes and over the (earlier, if causal) tokens of q's segment."""
    batch, heads, time, size = queries.shape
    kv_heads = own.keys.shape[1]
    chex.assert_shape([own.keys, own.values], (batch, kv_heads, time, size))
    chex.assert_shape(segments, (batch, time))
    visible = segments[:, :, None] == segments[:, None, :]
    if causal:
        visible &= jnp.tri(time, dtype=bool)
    sources = [*((prefix.key_values, prefix.mask[:, None]) for prefix in prefixes), (own, visible)]
    precision = matmul_precision(queries.dtype)

    def by_source(x: Array, rows: int) -> Array:
        """[batch, heads, time, n] -> [rows, siblings, kv_heads, heads of a group, time, n]"""
        return x.reshape(rows, batch // rows, kv_heads, heads // kv_heads, time, x.shape[-1])

    def score(keys: Array, mask: Array) -> Array:
        grouped = by_source(queries, len(keys))
        scores = jnp.einsum("rskgtd,rkud->rskgtu", grouped, keys, precision=precision, preferred_element_type="float32")
        scores = jnp.where(mask[:, None, None, None], scores / math.sqrt(size), jnp.finfo(jnp.float32).min)
        return scores.reshape(batch, heads, time, -1)

    def mix(weights: Array, values: Array) -> Array:
        grouped = by_source(weights.astype(values.dtype), len(values))
        return jnp.einsum("rskgtu,rkud->rskgtd", grouped, values, precision=precision).reshape(queries.shape)

    scores = [score(source.keys, mask) for source, mask in sources]
    weights = jax.lax.split(jax.nn.softmax(jnp.concatenate(scores, -1)), [part.shape[-1] for part in scores], 3)
    first, *rest = (mix(part, source.values) for part, (source, _) in zip(weights, sources, strict=True))
    return sum(rest, first)

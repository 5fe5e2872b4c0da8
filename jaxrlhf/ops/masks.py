"""Masks from lengths, and statistics over the tokens that a mask keeps."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def length_mask(lengths: Int[Array, "*batch"], width: int) -> Bool[Array, "*batch width"]:
    """mask[..., t] = t < lengths[...]"""
    return jnp.arange(width) < jnp.asarray(lengths)[..., None]


def is_stop(tokens: Int[Array, "*shape"], stop_ids: Sequence[int]) -> Bool[Array, "*shape"]:
    """Whether each token is one of `stop_ids`."""
    return jnp.isin(jnp.asarray(tokens), jnp.asarray(stop_ids, jnp.int32))


def response_lengths(
    tokens: Int[Array, "batch response"], stop_ids: Sequence[int]
) -> tuple[Int[Array, " batch"], Bool[Array, " batch"]]:
    """Each row's length up to and including its first stop token, and whether it has one."""
    chex.assert_rank(tokens, 2)
    stops = is_stop(tokens, stop_ids)
    finished = stops.any(-1)
    return jnp.where(finished, stops.argmax(-1) + 1, tokens.shape[-1]), finished


def last_true(mask: Bool[Array, "batch response"]) -> Bool[Array, "batch response"]:
    """Keeps only the last true entry of each row."""
    mask = jnp.asarray(mask, bool)
    return mask & (jnp.cumsum(mask, -1) == mask.sum(-1, keepdims=True))


def masked(x: Array, mask: Array) -> Array:
    """`x` on the mask and zero off it. It selects and never multiplies, so a NaN off the mask is gone."""
    x, mask = jnp.asarray(x), jnp.asarray(mask, bool)
    chex.assert_equal_shape([x, mask])
    return jnp.where(mask, x, jnp.zeros_like(x))


def masked_mean(x: Float[Array, "*shape"], mask: Bool[Array, "*shape"]) -> Float[Array, ""]:
    """sum(x on the mask) / count(mask) in float32; zero for an empty mask."""
    return masked(x, mask).sum(dtype=jnp.float32) / jnp.maximum(jnp.count_nonzero(jnp.asarray(mask)), 1)


def center(x: Float[Array, "*shape"], mask: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x - mean(x) on the mask, zero off it."""
    x = masked(jnp.asarray(x, jnp.float32), mask)
    x = x - masked_mean(x, mask)
    # The second pass removes the first one's rounding, which whitening would blow up when all values are equal.
    return masked(x - masked_mean(x, mask), mask)


def masked_variance(x: Float[Array, "*shape"], mask: Bool[Array, "*shape"]) -> Float[Array, ""]:
    """The population variance of `x` on the mask."""
    return masked_mean(center(x, mask) ** 2, mask)


def whiten(x: Float[Array, "*shape"], mask: Bool[Array, "*shape"], *, epsilon: float = 1e-8) -> Float[Array, "*shape"]:
    """(x - mean) / sqrt(variance + epsilon), with the population statistics of the mask; zero off the mask."""
    return center(x, mask) * jax.lax.rsqrt(masked_variance(x, mask) + epsilon)

"""From logits to log-probabilities."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def token_logprobs(logits: Float[Array, "*shape vocab"], tokens: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """log softmax(logits)[tokens], in float32.

    Nothing is shifted or broadcast: `logits[i]` is the distribution that `tokens[i]` was drawn from, and any other
    pair of shapes raises. An id outside the vocabulary gives NaN.
    """
    logits, tokens = jnp.asarray(logits, jnp.float32), jnp.asarray(tokens)
    chex.assert_shape(logits, (*tokens.shape, None))
    chosen = jnp.take_along_axis(logits, tokens[..., None], -1, mode="fill")[..., 0]
    return jnp.where(tokens >= 0, chosen, jnp.nan) - jax.nn.logsumexp(logits, -1)


def masked_log_softmax(
    logits: Float[Array, "*shape vocab"], allowed: Bool[Array, "*#shape vocab"]
) -> Float[Array, "*shape vocab"]:
    """The log-softmax over the allowed entries.

    The others hold zero, not -inf, so they drop out of `entropy` and `exact_kl` and no gradient is NaN.
    """
    logits = jnp.where(allowed, logits, jnp.finfo(logits.dtype).min)
    return jnp.where(allowed, jax.nn.log_softmax(logits), 0.0)


def entropy(logprobs: Float[Array, "*shape vocab"]) -> Float[Array, "*shape"]:
    """-sum(p log p) over the last axis. Impossible entries may hold -inf, or zero as from `masked_log_softmax`."""
    return -jnp.sum(jnp.exp(logprobs) * jnp.where(jnp.isneginf(logprobs), 0.0, logprobs), -1)

"""Drawing one token from a row of logits."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrlhf.ops.logprobs import token_logprobs

TOP_P_CAP = 1024
"""How many ids top-p keeps at most when top-k is not set. Every kept id is stored until the update."""

_BLOCK = 128


class Draw(NamedTuple):
    token: Int[Array, "*shape"]
    logprob: Float[Array, "*shape"]
    """Under the distribution that the token was drawn from, so after bans, top-k and top-p."""
    kept_ids: Int[Array, "*shape kept"] | None
    """The ids that top-k and top-p kept, then -1s; None if neither is set."""


def draw(
    key: PRNGKeyArray,
    logits: Float[Array, " vocab"],
    allowed: Bool[Array, " vocab"],
    top_k: int | None = None,
    top_p: float | None = None,
) -> Draw:
    """Draws from softmax(logits) over the allowed ids.

    Top-k keeps the k likeliest. Top-p then keeps the fewest of the likeliest that hold `top_p` of what is left.
    """
    chex.assert_rank(logits, 1)
    chex.assert_equal_shape([logits, allowed])
    logits = jnp.where(allowed, logits, -jnp.inf)
    if top_k is None and top_p is None:
        return Draw(*_draw_by_blocks(key, logits), None)

    top, ids = jax.lax.top_k(logits, min(top_k or TOP_P_CAP, len(logits)))
    if top_p is not None:
        probs = jnp.exp(top - jax.nn.logsumexp(top if top_k else logits))
        top = jnp.where(jnp.cumsum(probs) - probs < top_p, top, -jnp.inf)
    choice = jax.random.categorical(key, top)
    return Draw(ids[choice], token_logprobs(top, choice), jnp.where(jnp.isneginf(top), -1, ids))


def _draw_by_blocks(key: PRNGKeyArray, logits: Array) -> tuple[Array, Array]:
    """A block by its mass, then an id within it: exact, with hundreds of random numbers instead of one per id."""
    blocks = (logits - logits.max()).reshape(-1, math.gcd(len(logits), _BLOCK))
    masses = jnp.exp(blocks).sum(-1)
    block_key, offset_key = jax.random.split(key)
    block = jax.random.categorical(block_key, jnp.log(masses))
    within = logits.reshape(blocks.shape)[block] - logits.max()
    offset = jax.random.categorical(offset_key, within)
    return block * blocks.shape[1] + offset, within[offset] - jnp.log(masses.sum())

"""PPO's loss terms, token by token. The caller takes the one masked mean, over the whole minibatch."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.ops.kl import MAX_LOG_RATIO, k1


def importance_ratio(logprobs: Float[Array, "*shape"], old_logprobs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp(logprobs - old_logprobs), capped at exp(20)."""
    return jnp.exp(jnp.minimum(k1(logprobs, old_logprobs), MAX_LOG_RATIO))


def clipped_policy_loss(
    logprobs: Float[Array, "*shape"],
    old_logprobs: Float[Array, "*shape"],
    advantages: Float[Array, "*shape"],
    clip: float,
) -> tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]:
    """-min(ratio A, clip(ratio, 1 - clip, 1 + clip) A), and where the clipped term is the one in force."""
    chex.assert_equal_shape([logprobs, advantages])
    ratio = importance_ratio(logprobs, old_logprobs)
    return _pessimistic(-advantages * ratio, -advantages * jnp.clip(ratio, 1 - clip, 1 + clip))


def clipped_value_loss(
    values: Float[Array, "*shape"],
    old_values: Float[Array, "*shape"],
    returns: Float[Array, "*shape"],
    clip: float | None,
) -> tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]:
    """max((V - R)^2, (clip(V, old - clip, old + clip) - R)^2) / 2, and where the clipped term is the one in force.

    With `clip=None` it is (V - R)^2 / 2.
    """
    chex.assert_equal_shape([values, old_values, returns])
    clipped = values if clip is None else jnp.clip(values, old_values - clip, old_values + clip)
    return _pessimistic(0.5 * (values - returns) ** 2, 0.5 * (clipped - returns) ** 2)


def entropy_bonus(entropy: Float[Array, "*shape"], coef: float) -> Float[Array, "*shape"]:
    """-coef H: added to a loss, it rewards entropy."""
    chex.assert_rank(coef, 0)
    return -coef * entropy


def _pessimistic(plain: Array, clipped: Array) -> tuple[Array, Array]:
    in_force = clipped > plain
    return jnp.where(in_force, clipped, plain), in_force

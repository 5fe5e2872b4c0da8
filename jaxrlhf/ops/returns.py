"""Advantages: from a critic by GAE, or from the other samples of a prompt."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrlhf.ops.masks import center, masked, whiten


def gae(
    rewards: Float[Array, "batch response"],
    values: Float[Array, "batch response"],
    mask: Bool[Array, "batch response"],
    gamma: Float[ArrayLike, ""],
    lam: Float[ArrayLike, ""],
) -> tuple[Float[Array, "batch response"], Float[Array, "batch response"]]:
    """Advantages and returns, both zero off the mask.

        advantages[t] = rewards[t] + gamma values[t'] - values[t] + gamma lam advantages[t']
        returns[t]    = advantages[t] + values[t]

    t' is the next token on the mask, so the sums carry across tokens that the policy did not write. After the last
    one, value and advantage are zero.
    """
    mask = jnp.asarray(mask, bool)
    chex.assert_rank(mask, 2)
    rewards, values = (masked(jnp.asarray(x, jnp.float32), mask) for x in (rewards, values))

    def step_back(later: tuple[Array, Array], token: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (next_value, next_advantage), (reward, value, real) = later, token
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        return (jnp.where(real, value, next_value), jnp.where(real, advantage, next_advantage)), advantage

    zeros = jnp.zeros(len(mask), jnp.float32)
    _, advantages = jax.lax.scan(step_back, (zeros, zeros), (rewards.T, values.T, mask.T), reverse=True)
    advantages = masked(advantages.T, mask)
    return advantages, advantages + values


def group_advantages(
    rewards: Float[Array, "prompts samples"], mask: Bool[Array, "prompts samples"], *, scale_by_std: bool = True
) -> Float[Array, "prompts samples"]:
    """GRPO's (reward - group mean) / group deviation, over the samples on the mask; zero off it."""
    chex.assert_rank(rewards, 2)
    return jax.vmap(whiten if scale_by_std else center)(rewards, mask)


def leave_one_out_advantages(
    rewards: Float[Array, "prompts samples"], mask: Bool[Array, "prompts samples"]
) -> Float[Array, "prompts samples"]:
    """RLOO's reward - mean of the group's other samples on the mask; zero off it, and for a sample that is alone."""
    count = jnp.count_nonzero(mask, -1, keepdims=True)
    return group_advantages(rewards, mask, scale_by_std=False) * count / jnp.maximum(count - 1, 1)

"""From a score for each response to an advantage and a return for each token."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.ops.kl import kl_penalized_rewards
from jaxrlhf.ops.masks import last_true, length_mask, masked, masked_variance, whiten
from jaxrlhf.ops.returns import gae, group_advantages, leave_one_out_advantages
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.rollout import Rollout

_NO_VARIANCE = 1e-8

PerToken = Float[Array, "batch response"]
AdvantageFn = Callable[[PerToken, PerToken, Bool[Array, "batch response"], PPOConfig], tuple[PerToken, PerToken]]
"""(rewards, values, mask, config) -> (advantages, returns), over the whole of a step's batch."""


class Targets(NamedTuple):
    """What a loss compares its predictions with. All are fixed for the step, and zero off the mask."""

    mask: Bool[Array, "batch response"]
    tokens: Array
    logprobs: PerToken
    """Under the policy that sampled."""
    ref_logprobs: PerToken
    values: PerToken
    rewards: PerToken
    advantages: PerToken
    returns: PerToken


def estimate_advantages(
    rewards: PerToken, values: PerToken, mask: Bool[Array, "batch response"], config: PPOConfig
) -> tuple[PerToken, PerToken]:
    """Advantages and returns, by `algorithm.name`.

    PPO uses GAE, with `algorithm.lam` for the advantages and `critic.lam` for the returns. At their default of 1, a
    return is the sum of the rewards from its token on, and an advantage is that less the value. GRPO and RLOO give
    each token its response's total reward, compared with those of the prompt's other samples.
    """
    settings = config.algorithm
    advantages, returns = gae(rewards, values, mask, settings.gamma, config.lam)
    if config.critic.lam != config.lam:
        _, returns = gae(rewards, values, mask, settings.gamma, config.critic.lam)
    if not config.has_critic:
        totals, present = (x.reshape(-1, config.batch.samples_per_prompt) for x in (rewards.sum(-1), mask.any(-1)))
        if settings.name == "grpo":
            by_row = group_advantages(totals, present, scale_by_std=settings.scale_by_std)
        else:
            by_row = leave_one_out_advantages(totals, present)
        advantages, returns = (jnp.where(mask, x.reshape(-1, 1), 0.0) for x in (by_row, totals))
    return whiten(advantages, mask) if settings.whiten_advantages else advantages, returns


def make_targets(
    rollout: Rollout,
    scores: Float[Array, " batch"] | PerToken,
    kl_coef: Float[Array, ""],
    config: PPOConfig,
    *,
    scored: Bool[Array, " batch"] | None = None,
    advantage_fn: AdvantageFn = estimate_advantages,
) -> Targets:
    """What `update` trains on: it adjusts the scores, adds a KL penalty in the reward, and estimates advantages."""
    token_scores, scored = scores_by_token(scores, rollout), jnp.bool(True) if scored is None else scored
    trained = scored & (rollout.finished | (not config.unfinished.drop))
    mask = rollout.mask & trained[:, None]
    scores = _adjusted(token_scores.sum(-1), rollout.finished, trained, config)
    # The last token takes the score, less what the tokens before it have already received.
    earlier = masked(token_scores, mask & ~last_true(mask))
    reward_coef = kl_coef if config.kl.placement == "reward" else 0.0
    rewards = earlier + kl_penalized_rewards(
        scores - earlier.sum(-1), rollout.logprobs, rollout.ref_logprobs, mask, reward_coef
    )
    if config.algorithm.whiten_rewards:
        # They are only scaled. A shift of each token's reward would pay a response for its length.
        variance = masked_variance(rewards, mask)
        rewards /= jnp.where(variance > _NO_VARIANCE, jnp.sqrt(variance), 1.0)
    values = masked(rollout.values, mask)
    advantages, returns = advantage_fn(rewards, values, mask, config)
    tokens = rollout.responses.tokens
    targets = Targets(mask, tokens, rollout.logprobs, rollout.ref_logprobs, values, rewards, advantages, returns)
    return jax.tree.map(lambda x: masked(x, mask), targets)


def _adjusted(scores: Array, finished: Array, trained: Array, config: PPOConfig) -> Array:
    if config.score.normalize:
        scores = whiten(scores, trained)
    if config.score.clip:  # An infinite score must still stop the update.
        scores = jnp.where(jnp.isinf(scores), scores, jnp.clip(scores, -config.score.clip, config.score.clip))
    unfinished = config.unfinished
    return jnp.where(finished, scores, scores - unfinished.penalty if unfinished.score is None else unfinished.score)


def scores_by_token(scores: Array, rollout: Rollout) -> PerToken:
    """Puts every score on a token that the policy wrote.

    A score for a whole response lands on the last such token. A score on a token that the policy did not write goes to
    the one that it wrote last before it, or, if there is none, to its first:

        scores  0 5 1
        mask    1 0 1
        result  5 0 1
    """
    scores, mask = jnp.asarray(scores, jnp.float32), rollout.mask
    chex.assert_shape(scores, mask.shape[: max(scores.ndim, 1)])
    if scores.ndim == 1:
        return jnp.where(last_true(mask), scores[:, None], 0.0)
    width = mask.shape[1]
    scores = masked(scores, length_mask(rollout.responses.lengths, width))
    owners = jax.lax.cummax(jnp.where(mask, jnp.arange(width), mask.argmax(-1, keepdims=True)), axis=1)
    return masked(jax.vmap(lambda row, owner: jnp.zeros(width).at[owner].add(row))(scores, owners), mask)

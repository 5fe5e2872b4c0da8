"""From a score for each response to an advantage and a return for each token."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.ops.kl import kl_penalized_rewards
from jaxrlhf.ops.masks import last_true, masked, masked_mean, whiten
from jaxrlhf.ops.returns import gae, group_advantages, leave_one_out_advantages
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.rollout import Rollout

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

    PPO uses GAE; with a per-prompt critic lambda is 1, which gives the return-to-go less the baseline. GRPO and RLOO
    give each token its response's total reward, compared with those of the prompt's other samples.
    """
    settings = config.algorithm
    advantages, returns = gae(rewards, values, mask, settings.gamma, config.lam)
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
    token_scores, scored = scores_by_token(scores, rollout.mask), jnp.bool(True) if scored is None else scored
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
        rewards = masked(whiten(rewards, mask) + masked_mean(rewards, mask), mask)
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


def scores_by_token(scores: Array, mask: Bool[Array, "batch response"]) -> PerToken:
    """Scores for each response, [batch], land on the last token; those for each token stay as they are."""
    scores = jnp.asarray(scores, jnp.float32)
    chex.assert_shape(scores, mask.shape[: max(scores.ndim, 1)])
    return masked(scores, mask) if scores.ndim == 2 else jnp.where(last_true(mask), scores[:, None], 0.0)

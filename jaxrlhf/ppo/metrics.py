"""What a step reports."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.ops.masks import masked, masked_mean, masked_variance
from jaxrlhf.ppo.advantages import Targets
from jaxrlhf.ppo.gradients import Metrics
from jaxrlhf.ppo.rollout import Rollout


def rollout_metrics(
    rollout: Rollout, scores: Float[Array, " batch"], scored: Bool[Array, " batch"], targets: Targets
) -> Metrics:
    """Over the responses that have a score."""
    mask = rollout.mask & scored[:, None]
    error, spread = (masked_variance(x, targets.mask) for x in (targets.returns - targets.values, targets.returns))
    return {
        "reward/score": masked_mean(scores, scored),
        "reward/std": jnp.sqrt(masked_variance(scores, scored)),
        "reward/scored": scored.mean(),
        "reward/penalized": masked_mean(targets.rewards.sum(-1), targets.mask.any(-1)),
        "kl/sequence": masked_mean(masked(rollout.kl, mask).sum(-1), scored),
        "policy/entropy": masked_mean(rollout.entropy, mask),
        "response/length": masked_mean(mask.sum(-1), scored),
        "response/finished": masked_mean(rollout.finished, scored),
        "value/mean": masked_mean(targets.values, targets.mask),
        "value/explained_variance": jnp.where(spread > 0, 1 - error / spread, 0.0),
    }


def update_metrics(history: Metrics, tokens: Array) -> Metrics:
    """One figure for each metric, from its value in each of the step's updates and their counts of tokens."""
    means = {name: (x * tokens).sum() / jnp.maximum(tokens.sum(), 1) for name, x in history.items()}
    return means | {
        # Only before the first update is the gap between the sampler and the training pass not learning.
        "policy/logprob_gap": history["policy/logprob_gap"][jnp.argmax(tokens > 0)],
        "optimizer/skipped": history["optimizer/skipped"].sum(),
    }

"""What a step reports."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.learning.accumulate import Metrics
from jaxrlhf.ops.masks import masked, masked_mean, masked_variance
from jaxrlhf.ppo.advantages import Targets
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.rollout import Rollout


def rollout_metrics(
    rollout: Rollout, scores: Float[Array, " batch"], scored: Bool[Array, " batch"], targets: Targets, config: PPOConfig
) -> Metrics:
    """Over the responses that have a score."""
    mask = rollout.mask & scored[:, None]
    metrics = {
        "reward/score": masked_mean(scores, scored),
        "reward/std": jnp.sqrt(masked_variance(scores, scored)),
        "reward/scored": scored.mean(),
        "reward/penalized": masked_mean(targets.rewards.sum(-1), targets.mask.any(-1)),
        "kl/sequence": masked_mean(masked(rollout.kl, mask).sum(-1), scored),
        "policy/entropy": masked_mean(rollout.entropy, mask),
        "response/length": masked_mean(mask.sum(-1), scored),
        "response/finished": masked_mean(rollout.finished, scored),
    }
    if config.batch.samples_per_prompt > 1 and len(scores) % config.batch.samples_per_prompt == 0:
        groups, present = (x.reshape(-1, config.batch.samples_per_prompt) for x in (scores, scored))
        equal = groups.max(-1, where=present, initial=-jnp.inf) == groups.min(-1, where=present, initial=jnp.inf)
        metrics["reward/equal_groups"] = masked_mean(equal, present.any(-1))
    if config.has_critic:
        error, spread = (masked_variance(x, targets.mask) for x in (targets.returns - targets.values, targets.returns))
        metrics["value/mean"] = masked_mean(targets.values, targets.mask)
        metrics["value/explained_variance"] = jnp.where(spread > 0, 1 - error / spread, 0.0)
    return metrics


def update_metrics(history: Metrics, tokens: Array, within_limit: Array) -> Metrics:
    """One figure for each metric, from its value in each of the step's updates and their counts of tokens."""
    means = {name: (x * tokens).sum() / jnp.maximum(tokens.sum(), 1) for name, x in history.items()}
    return means | {
        # The minibatch that passed `max_approx_kl` was not applied, and has no weight in the means.
        "policy/approx_kl": jnp.where(within_limit, means["policy/approx_kl"], history["policy/approx_kl"].max()),
        # Only before the first update is the gap between the sampler and the training pass not learning.
        "policy/logprob_gap": history["policy/logprob_gap"][jnp.argmax(tokens > 0)],
        "optimizer/skipped": history["optimizer/skipped"].sum(),
        "optimizer/updates": ((tokens > 0) & ~history["optimizer/skipped"]).sum(),
    }

"""PPO's loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrlhf.ops.kl import k2, k3
from jaxrlhf.ops.losses import (
    clipped_policy_loss,
    clipped_value_loss,
    entropy_bonus,
    importance_ratio,
    sequence_logprobs,
)
from jaxrlhf.ppo.advantages import PerToken, Targets
from jaxrlhf.ppo.config import PPOConfig


class Predictions(NamedTuple):
    """What the weights being trained say about the sampled tokens. Gradients flow through these; zero off the mask."""

    logprobs: PerToken
    values: PerToken
    entropy: PerToken
    kl: PerToken | None
    """The exact KL from the reference, if `kl.estimator` is exact."""


LossFn = Callable[[Predictions, Targets, Float[Array, ""], PPOConfig], tuple[PerToken, dict[str, Array]]]
"""(predictions, targets, kl_coef, config) -> (loss, metrics), each for every token.

The update averages them over the real tokens of the whole minibatch, however it is split over passes and devices. The
loss, and the metrics whose names begin with `loss/`, are averaged by `algorithm.denominator`.
"""


def ppo_loss(
    predictions: Predictions, targets: Targets, kl_coef: Float[Array, ""], config: PPOConfig
) -> tuple[PerToken, dict[str, Array]]:
    """policy loss + critic.coef value loss - entropy_coef entropy (+ kl_coef KL, if in the loss), for each token."""
    settings, logprobs = config.algorithm, predictions.logprobs
    if settings.ratio == "sequence":
        logprobs = sequence_logprobs(logprobs, targets.logprobs, targets.mask)
    loss, clipped = clipped_policy_loss(
        logprobs,
        targets.logprobs,
        targets.advantages,
        settings.clip,
        clip_high=settings.clip_high,
        dual_clip=settings.dual_clip,
    )
    metrics = {"loss/policy": loss, "policy/clip_fraction": clipped}
    if config.has_critic:
        value_loss, clipped = clipped_value_loss(
            predictions.values, targets.values, targets.returns, config.critic.clip
        )
        metrics |= {"loss/value": value_loss, "value/clip_fraction": clipped}
        loss += config.critic.coef * value_loss
    if settings.entropy_coef:  # Even at weight zero, its gradient would cost passes over the vocabulary.
        metrics["loss/entropy"] = entropy_bonus(predictions.entropy, 1.0)
        loss += settings.entropy_coef * metrics["loss/entropy"]
    if config.kl.placement == "loss":
        metrics["loss/kl"] = _kl_loss(predictions, targets, config.kl_estimator)
        loss += kl_coef * metrics["loss/kl"]
    return loss, metrics


def _kl_loss(predictions: Predictions, targets: Targets, estimator: str) -> PerToken:
    if estimator == "exact":
        return jnp.asarray(predictions.kl)
    if estimator == "k3":
        return k3(predictions.logprobs, targets.ref_logprobs)
    # The weight keeps k2's gradient that of the KL once the policy has moved from the one that sampled.
    weight = jax.lax.stop_gradient(importance_ratio(predictions.logprobs, targets.logprobs))
    return weight * k2(predictions.logprobs, targets.ref_logprobs)

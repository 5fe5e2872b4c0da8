"""The gradient of one minibatch, accumulated over microbatches."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.learning.accumulate import Metrics, sum_over_passes
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import head_input
from jaxrlhf.models.lora import adapt
from jaxrlhf.models.packing import Pass, put, take
from jaxrlhf.ops.kl import k3
from jaxrlhf.ops.losses import loss_weights
from jaxrlhf.ops.masks import masked
from jaxrlhf.ops.ridge import Moments
from jaxrlhf.ppo.advantages import Targets
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.critic import critic_states, head_moments, head_outputs, values_from
from jaxrlhf.ppo.forward import (
    compute_weights,
    pack_responses,
    response_states,
    response_statistics,
)
from jaxrlhf.ppo.loss import LossFn, Predictions
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState, learnt_by_gradient
from jaxrlhf.supervised import Packed, packed_means


def predict(
    weights: PyTree,
    state: PPOState,
    rollout: Rollout,
    part: Pass,
    targets: Targets,
    architecture: Architecture,
    config: PPOConfig,
) -> tuple[Predictions, dict[str, Moments]]:
    """The training pass of policy and critic, with `weights` in place of the state's own. Zero off the targets' mask.

    It also gives what a value head that is refitted needs to know of the pass.
    """
    mask = targets.mask
    policy, reference = adapt(state.reference, weights["policy"], config.lora), None
    hidden = response_states(policy, part, architecture, config)
    if rollout.ref_hidden is not None:  # Whatever lies off the mask, it must not reach the gradient.
        ref_hidden = jnp.where(take(mask, part.sources)[..., None], take(rollout.ref_hidden, part.sources), 0)
        reference = head_input(state.reference, ref_hidden, architecture)
    head, tokens = head_input(policy, hidden, architecture), rollout.responses.tokens
    statistics = response_statistics(head, reference, part, tokens, rollout.kept_ids, architecture, config)
    critic_hidden = critic_states(weights["critic"], state, hidden, part, architecture, config)
    packed = (statistics.logprobs, statistics.entropy, statistics.kl, head_outputs(weights["critic"], critic_hidden))
    logprobs, entropy, kl, outputs = jax.tree.map(lambda x: put(jnp.zeros(mask.shape), part.sources, x), packed)
    predictions = Predictions(logprobs, values_from(outputs, mask, config), entropy, kl)
    moments = {}
    if config.refits_head:
        moments = head_moments(state.head_fits, critic_hidden, outputs, targets.returns, mask, part)
    return jax.tree.map(lambda x: masked(x, mask), predictions), moments


def minibatch_gradients(
    state: PPOState,
    rollout: Rollout,
    targets: Targets,
    pretraining: Packed | None,
    needed: Array,
    architecture: Architecture,
    config: PPOConfig,
    loss_fn: LossFn,
) -> tuple[PyTree, Metrics, dict[str, Moments]]:
    """The float32 gradient of the minibatch's loss, the means of its metrics, and the value head's moments.

    Once a KL limit has ended the epochs, this is not `needed`, and gives zeros at no cost.
    """
    weights, tokens = compute_weights(state, config), jnp.maximum(targets.mask.sum(), 1)
    token_weights = loss_weights(targets.mask, config.algorithm.denominator, config.sampling.max_new_tokens)

    def share_of_mean(name: str, x: Array) -> Array:
        """The parts of the loss are averaged as it is, so that they add up to it."""
        return (x * token_weights).sum() if name.startswith("loss/") else x.sum(dtype=jnp.float32) / tokens

    def share_of_loss(weights: PyTree, part: Pass) -> tuple[Array, tuple[Metrics, dict[str, Moments]]]:
        """The loss sees rows as they were before packing, masked to the responses of this pass."""
        mask = put(jnp.zeros_like(targets.mask), part.sources, part.sources >= 0) & targets.mask
        own_targets = jax.tree.map(lambda x: masked(x, mask), targets)
        predictions, moments = predict(weights, state, rollout, part, own_targets, architecture, config)
        loss, metrics = loss_fn(predictions, own_targets, state.kl_coef, config)
        for name, x in {"the loss": loss, **metrics}.items():
            if jnp.shape(x) != mask.shape:
                raise InputError(f"loss_fn must give {name} for each token, [batch, response], not {jnp.shape(x)}")
        metrics = metrics | {
            "loss/total": loss,
            "policy/approx_kl": k3(targets.logprobs, predictions.logprobs),
            "policy/logprob_gap": abs(predictions.logprobs - targets.logprobs),
        }
        shares = {name: share_of_mean(name, masked(x, mask)) for name, x in metrics.items()}
        return shares["loss/total"], (shares, moments)

    passes, count = pack_responses(rollout.prompts, rollout.responses, targets.mask, architecture, config)
    count = count * needed if config.algorithm.max_approx_kl else count
    of_pass = functools.partial(jax.grad(share_of_loss, has_aux=True), weights)
    grads, (metrics, moments) = sum_over_passes(of_pass, passes, count)
    if pretraining is not None:
        text = pretraining._replace(passes=pretraining.passes * needed)
        text_grads, text_metrics = packed_means(weights["policy"], state.reference, text, architecture, config)
        grads["policy"] = optax.tree.add_scale(grads["policy"], config.algorithm.pretraining_coef, text_grads)
        metrics["loss/pretraining"] = text_metrics["loss/total"]
        metrics["loss/total"] += config.algorithm.pretraining_coef * metrics["loss/pretraining"]
    return learnt_by_gradient(grads, config), metrics, moments

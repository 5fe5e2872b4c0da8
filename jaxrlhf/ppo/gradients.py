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
from jaxrlhf.ppo.advantages import Targets
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.forward import (
    baselines,
    compute_weights,
    pack_responses,
    predict_values,
    response_states,
    response_statistics,
)
from jaxrlhf.ppo.loss import LossFn, Predictions
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.supervised import Packed, packed_means


def predict(
    weights: PyTree,
    state: PPOState,
    rollout: Rollout,
    part: Pass,
    mask: Array,
    architecture: Architecture,
    config: PPOConfig,
) -> Predictions:
    """The training pass of policy and critic, with `weights` in place of the state's own. Zero off `mask`."""
    policy, reference = adapt(state.reference, weights["policy"], config.lora), None
    hidden = response_states(policy, part, architecture, config)
    if rollout.ref_hidden is not None:  # Whatever lies off the mask, it must not reach the gradient.
        ref_hidden = jnp.where(take(mask, part.sources)[..., None], take(rollout.ref_hidden, part.sources), 0)
        reference = head_input(state.reference, ref_hidden, architecture)
    head, tokens = head_input(policy, hidden, architecture), rollout.responses.tokens
    statistics = response_statistics(head, reference, part, tokens, rollout.kept_ids, architecture, config)
    values = predict_values(weights["critic"], state, hidden, part, architecture, config)
    packed = Predictions(statistics.logprobs, values, statistics.entropy, statistics.kl)
    rows = jax.tree.map(lambda x: put(jnp.zeros(mask.shape), part.sources, x), packed)
    return jax.tree.map(lambda x: masked(x, mask), rows._replace(values=baselines(rows.values, config)))


def minibatch_gradients(
    state: PPOState,
    rollout: Rollout,
    targets: Targets,
    pretraining: Packed | None,
    needed: Array,
    architecture: Architecture,
    config: PPOConfig,
    loss_fn: LossFn,
) -> tuple[PyTree, Metrics]:
    """The float32 gradient of the minibatch's loss, and the means of its metrics over the real tokens.

    Once a KL limit has ended the epochs, this is not `needed`, and gives zeros at no cost.
    """
    weights, tokens = compute_weights(state, config), jnp.maximum(targets.mask.sum(), 1)
    token_weights = loss_weights(targets.mask, config.algorithm.denominator)

    def share_of_loss(weights: PyTree, part: Pass) -> tuple[Array, Metrics]:
        """The loss sees rows as they were before packing, masked to the responses of this pass."""
        mask = put(jnp.zeros_like(targets.mask), part.sources, part.sources >= 0) & targets.mask
        predictions = predict(weights, state, rollout, part, mask, architecture, config)
        loss, metrics = loss_fn(predictions, jax.tree.map(lambda x: masked(x, mask), targets), state.kl_coef, config)
        for name, x in {"the loss": loss, **metrics}.items():
            if jnp.shape(x) != mask.shape:
                raise InputError(f"loss_fn must give {name} for each token, [batch, response], not {jnp.shape(x)}")
        metrics = metrics | {
            "policy/approx_kl": k3(targets.logprobs, predictions.logprobs),
            "policy/logprob_gap": abs(predictions.logprobs - targets.logprobs),
        }
        shares = {name: masked(x, mask).sum(dtype=jnp.float32) / tokens for name, x in metrics.items()}
        shares["loss/total"] = (masked(loss, mask) * token_weights).sum()
        return shares["loss/total"], shares

    passes, count = pack_responses(rollout.prompts, rollout.responses, targets.mask, architecture, config)
    count = count * needed if config.algorithm.max_approx_kl else count
    grads, metrics = sum_over_passes(functools.partial(jax.grad(share_of_loss, has_aux=True), weights), passes, count)
    if pretraining is not None:
        text = pretraining._replace(passes=pretraining.passes * needed)
        text_grads, text_metrics = packed_means(weights["policy"], state.reference, text, architecture, config)
        grads["policy"] = optax.tree.add_scale(grads["policy"], config.algorithm.pretraining_coef, text_grads)
        metrics["loss/pretraining"] = text_metrics["loss/total"]
    return grads, metrics

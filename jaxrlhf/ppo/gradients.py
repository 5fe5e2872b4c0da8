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
from jaxrlhf.ops.kl import k3
from jaxrlhf.ops.losses import loss_weights
from jaxrlhf.ops.masks import masked
from jaxrlhf.ppo.advantages import Targets
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.forward import (
    compute_weights,
    count_microbatches,
    predict_values,
    response_states,
    response_statistics,
)
from jaxrlhf.ppo.loss import LossFn, Predictions
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.sharding import split_rows
from jaxrlhf.supervised import Packed, packed_means


def predict(
    weights: PyTree, state: PPOState, rollout: Rollout, architecture: Architecture, config: PPOConfig
) -> Predictions:
    """The training pass of policy and critic, with `weights` in place of the state's own."""
    policy = adapt(state.reference, weights["policy"], config.lora)
    prompts, responses = rollout.prompts, rollout.responses
    hidden = response_states(policy, prompts, responses, architecture, config)
    statistics = response_statistics(
        head_input(policy, hidden, architecture),
        None if rollout.ref_hidden is None else head_input(state.reference, rollout.ref_hidden, architecture),
        responses.tokens,
        rollout.kept_ids,
        architecture,
        config,
    )
    values = predict_values(weights["critic"], state, hidden, prompts, responses, architecture, config)
    return Predictions(statistics.logprobs, values, statistics.entropy, statistics.kl)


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

    def share_of_loss(weights: PyTree, microbatch: tuple[Rollout, Targets, Array]) -> tuple[Array, Metrics]:
        rollout, targets, token_weights = microbatch
        if rollout.ref_hidden is not None:  # Whatever padding holds, it must not reach the gradient.
            rollout = rollout.replace(ref_hidden=jnp.where(targets.mask[..., None], rollout.ref_hidden, 0))
        predictions = predict(weights, state, rollout, architecture, config)
        predictions = jax.tree.map(lambda x: masked(x, targets.mask), predictions)
        loss, metrics = loss_fn(predictions, targets, state.kl_coef, config)
        for name, x in {"the loss": loss, **metrics}.items():
            if jnp.shape(x) != targets.mask.shape:
                raise InputError(f"loss_fn must give {name} for each token, [batch, response], not {jnp.shape(x)}")
        metrics = metrics | {
            "policy/approx_kl": k3(targets.logprobs, predictions.logprobs),
            "policy/logprob_gap": abs(predictions.logprobs - targets.logprobs),
        }
        shares = {name: masked(x, targets.mask).sum(dtype=jnp.float32) / tokens for name, x in metrics.items()}
        shares["loss/total"] = (masked(loss, targets.mask) * token_weights).sum()
        return shares["loss/total"], shares

    count = count_microbatches(rollout.prompts, rollout.responses, config)
    microbatches = split_rows((rollout, targets, loss_weights(targets.mask, config.algorithm.denominator)), count)
    passes = count * needed if config.algorithm.max_approx_kl else count
    grads, metrics = sum_over_passes(
        functools.partial(jax.grad(share_of_loss, has_aux=True), weights), microbatches, passes
    )
    if pretraining is not None:
        text = pretraining._replace(passes=pretraining.passes * needed)
        text_grads, text_metrics = packed_means(weights["policy"], state.reference, text, architecture, config)
        grads["policy"] = optax.tree.add_scale(grads["policy"], config.algorithm.pretraining_coef, text_grads)
        metrics["loss/pretraining"] = text_metrics["loss/total"]
    return grads, metrics

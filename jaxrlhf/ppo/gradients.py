"""The gradient of one minibatch, accumulated over microbatches."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.lora import adapt
from jaxrlhf.models.placement import constrain_weights
from jaxrlhf.ops.masks import masked
from jaxrlhf.ppo.advantages import Targets
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.forward import (
    compute_weights,
    count_microbatches,
    head_input,
    predict_values,
    response_states,
    response_statistics,
)
from jaxrlhf.ppo.loss import LossFn, Predictions
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.sharding import split_rows

Metrics = dict[str, Array]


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
    state: PPOState, rollout: Rollout, targets: Targets, architecture: Architecture, config: PPOConfig, loss_fn: LossFn
) -> tuple[PyTree, Metrics]:
    """The float32 gradient of the loss's mean over the minibatch's real tokens, and the means of its metrics."""
    tokens = jnp.maximum(targets.mask.sum(), 1)

    def share_of_mean(weights: PyTree, rollout: Rollout, targets: Targets) -> tuple[Array, Metrics]:
        if rollout.ref_hidden is not None:  # Whatever padding holds, it must not reach the gradient.
            rollout = rollout.replace(ref_hidden=jnp.where(targets.mask[..., None], rollout.ref_hidden, 0))
        predictions = predict(weights, state, rollout, architecture, config)
        predictions = jax.tree.map(lambda x: masked(x, targets.mask), predictions)
        loss, metrics = loss_fn(predictions, targets, state.kl_coef, config)
        metrics = metrics | {"loss/total": loss, "policy/logprob_gap": abs(predictions.logprobs - targets.logprobs)}
        for name, x in metrics.items():
            if jnp.shape(x) != targets.mask.shape:
                raise InputError(f"loss_fn must give {name} for each token, [batch, response], not {jnp.shape(x)}")
        shares = {name: masked(x, targets.mask).sum(dtype=jnp.float32) / tokens for name, x in metrics.items()}
        return shares["loss/total"], shares

    weights = compute_weights(state, config)

    def accumulate(total: PyTree, microbatch: tuple[Rollout, Targets]) -> tuple[PyTree, Metrics]:
        grads, shares = jax.grad(share_of_mean, has_aux=True)(weights, *microbatch)
        return constrain_weights(optax.tree.add(total, grads)), shares

    microbatches = split_rows((rollout, targets), count_microbatches(rollout.prompts, rollout.responses, config))
    grads, shares = jax.lax.scan(accumulate, optax.tree.zeros_like(state.trainable), microbatches)
    return grads, jax.tree.map(jnp.sum, shares)

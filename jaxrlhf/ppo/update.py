"""Learning from one scored rollout."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.fingerprints import StaticFunction
from jaxrlhf.learning.accumulate import Metrics
from jaxrlhf.learning.optimizer import apply_if, at_update, judge
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.placement import constrain_weights
from jaxrlhf.ops.kl import adaptive_kl_coef, fixed_kl_coef
from jaxrlhf.ops.ridge import zero_moments
from jaxrlhf.ppo.advantages import AdvantageFn, estimate_advantages, make_targets, scores_by_token
from jaxrlhf.ppo.config import BatchConfig, KLConfig, PPOConfig
from jaxrlhf.ppo.critic import refit_head
from jaxrlhf.ppo.gradients import minibatch_gradients
from jaxrlhf.ppo.loss import LossFn, ppo_loss
from jaxrlhf.ppo.metrics import rollout_metrics, update_metrics
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState, follow_config, for_critic, learnt_by_gradient, optimizers
from jaxrlhf.sharding import constrain, on_mesh_of, shard_count
from jaxrlhf.supervised import Packed

STATIC_ARGUMENTS = ("architecture", "config", "loss_fn", "advantage_fn", "optimizer")


def update(
    state: PPOState,
    rollout: Rollout,
    scores: Float[Array, " batch"] | Float[Array, "batch response"],
    architecture: Architecture,
    config: PPOConfig,
    *,
    scored: Bool[Array, " batch"] | None = None,
    pretraining: Packed | None = None,
    loss_fn: LossFn = ppo_loss,
    advantage_fn: AdvantageFn = estimate_advantages,
    optimizer: optax.GradientTransformation | None = None,
) -> tuple[PPOState, Metrics]:
    """KL-penalised rewards, advantages, epochs x minibatches of updates, then the KL controller.

    `scores` has a number for each response or for each token. A row where `scored` is false leaves the loss and every
    statistic. `pretraining` stacks one `Packed` batch of text for each update. `state` is not donated.

    It is compiled once for each shape and config, and again if a field of `loss_fn` or `advantage_fn` changes.
    """
    return _compiled_update(
        state,
        rollout,
        _as_array(scores, np.float32),
        architecture,
        config,
        scored=_as_array(np.ones(len(rollout.finished)) if scored is None else scored, bool),
        pretraining=pretraining,
        loss_fn=StaticFunction(loss_fn),
        advantage_fn=StaticFunction(advantage_fn),
        optimizer=optimizer,
    )


def _as_array(values: Any, dtype: type) -> Any:
    """To `jax.jit` each item of a list is an argument, and each mixture of their types another program."""
    on_devices = any(isinstance(x, jax.Array) for x in jax.tree.leaves(values))
    return jnp.asarray(values, dtype) if on_devices else np.asarray(values, dtype)


@functools.partial(jax.jit, static_argnames=STATIC_ARGUMENTS)
def _compiled_update(
    state: PPOState,
    rollout: Rollout,
    scores: Array,
    architecture: Architecture,
    config: PPOConfig,
    *,
    scored: Array,
    pretraining: Packed | None,
    loss_fn: LossFn,
    advantage_fn: AdvantageFn,
    optimizer: optax.GradientTransformation | None,
) -> tuple[PPOState, Metrics]:
    config = for_critic(config, state.critic_architecture)
    scores = scores_by_token(scores, rollout)
    chex.assert_equal_shape([scored, rollout.finished])
    if (pretraining is None) != (config.algorithm.pretraining_coef == 0):
        raise InputError("algorithm.pretraining_coef and `pretraining` text go together")
    with on_mesh_of(state):
        config.batch.check_divides(len(scores), shard_count("batch"))
        state = follow_config(state, config, optimizer)
        targets = make_targets(rollout, scores, state.kl_coef, config, scored=scored, advantage_fn=advantage_fn)

        def learn(carry: tuple[PPOState, Array, PyTree], batch: tuple[Array, Array, Packed | None]) -> PyTree:
            state, was_within_limit, moments = carry
            number, rows, text = batch
            part, part_targets = constrain(jax.tree.map(lambda x: x[rows], (rollout, targets)), "batch")
            grads, metrics, new_moments = minibatch_gradients(
                state, part, part_targets, text, was_within_limit, architecture, config, loss_fn
            )
            passes_limit = metrics["policy/approx_kl"] > (config.algorithm.max_approx_kl or jnp.inf)
            within_limit = was_within_limit & ~passes_limit
            tokens = jnp.where(within_limit, part_targets.mask.sum(), 0)
            state, applied = _apply(state, grads, tokens > 0, number, config, optimizer)
            return (state, within_limit, optax.tree.add(moments, new_moments)), (metrics | applied, tokens)

        order = _minibatch_rows(state.step_keys()[1], len(scores), config.batch)
        no_moments = {name: zero_moments(fit) for name, fit in state.head_fits.items() if config.refits_head}
        batches = (jnp.arange(config.batch.updates), order, pretraining)
        (learned, within_limit, moments), (history, tokens) = _scan(learn, (state, jnp.bool(True), no_moments), batches)
        learned = refit_head(learned, moments)
        metrics = rollout_metrics(rollout, scores.sum(-1), scored, targets, config)
        metrics |= update_metrics(history, tokens, within_limit)
        metrics["kl/coef"] = state.kl_coef
        if optimizer is None:
            metrics["optimizer/learning_rate"] = learned.opt_state["policy"].hyperparams["learning_rate"]
        kl_coef = _control_kl(state.kl_coef, metrics["kl/sequence"], scored.sum(), config.kl)
        return constrain_weights(learned.replace(kl_coef=kl_coef, step=state.step + 1)), constrain(metrics)


def _scan(function: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, items: PyTree) -> PyTree:
    """`jax.lax.scan`, less the time that it takes to compile a loop over a whole state for one item."""
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.lax.scan(function, carry, items)
    carry, result = function(carry, jax.tree.map(lambda x: x[0], items))
    return carry, jax.tree.map(lambda x: x[None], result)


def _minibatch_rows(key: PRNGKeyArray, rows: int, batch: BatchConfig) -> Int[Array, "updates rows"]:
    """Each epoch deals all rows into minibatches, in an order of its own."""
    order = jnp.tile(jnp.arange(rows), (batch.epochs, 1))
    if batch.minibatches > 1:
        order = jax.random.permutation(key, order, axis=1, independent=True)
    return jnp.sort(order.reshape(batch.updates, -1))  # Samples of one prompt stay side by side, to share it.


def _apply(
    state: PPOState,
    grads: PyTree,
    wanted: Array,
    number: Array,
    config: PPOConfig,
    optimizer: optax.GradientTransformation | None,
) -> tuple[PPOState, Metrics]:
    """Applies the gradients of the step's update `number`, if they are finite and `wanted`."""
    sound, skipped, metrics = judge(grads, wanted, state.skipped_in_a_row)
    steps_taken = {"policy": state.step - config.critic.warmup_steps, "critic": state.step}
    weights, opt_state = learnt_by_gradient(state.trainable, config), dict(state.opt_state)
    for name, own in optimizers(config, optimizer).items():
        if optimizer is None:
            opt_state[name] = at_update(opt_state[name], steps_taken[name] * config.batch.updates + number)
        allowed = sound & (steps_taken[name] >= 0)
        weights[name], opt_state[name] = apply_if(allowed, own, grads[name], weights[name], opt_state[name])
    state = state.replace(
        policy=weights["policy"], critic=state.critic | weights["critic"], opt_state=opt_state, skipped_in_a_row=skipped
    )
    return constrain_weights(state), metrics


def _control_kl(coef: Array, kl: Array, samples: Array, config: KLConfig) -> Array:
    if config.target is None:
        return fixed_kl_coef(coef, kl, samples)
    return adaptive_kl_coef(coef, kl, samples, target=config.target, horizon=config.horizon)

"""Learning from one scored rollout."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.learning.accumulate import Metrics
from jaxrlhf.learning.optimizer import apply_if, judge
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.placement import constrain_weights
from jaxrlhf.ops.kl import adaptive_kl_coef, fixed_kl_coef
from jaxrlhf.ppo.advantages import AdvantageFn, estimate_advantages, make_targets, scores_by_token
from jaxrlhf.ppo.config import BatchConfig, KLConfig, PPOConfig
from jaxrlhf.ppo.gradients import minibatch_gradients
from jaxrlhf.ppo.loss import LossFn, ppo_loss
from jaxrlhf.ppo.metrics import rollout_metrics, update_metrics
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState, optimizers
from jaxrlhf.sharding import constrain, on_mesh_of, shard_count
from jaxrlhf.supervised import Packed

STATIC_ARGUMENTS = ("architecture", "config", "loss_fn", "advantage_fn", "optimizer")


@functools.partial(jax.jit, static_argnames=STATIC_ARGUMENTS)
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
    """
    scores = scores_by_token(scores, rollout.mask)
    scored = jnp.ones(len(scores), bool) if scored is None else jnp.asarray(scored, bool)
    chex.assert_equal_shape([scored, rollout.finished])
    if (pretraining is None) != (config.algorithm.pretraining_coef == 0):
        raise InputError("algorithm.pretraining_coef and `pretraining` text go together")
    with on_mesh_of(state):
        config.batch.check_divides(len(scores), shard_count("batch"))
        targets = make_targets(rollout, scores, state.kl_coef, config, scored=scored, advantage_fn=advantage_fn)

        def learn(carry: tuple[PPOState, Array], batch: tuple[Array, Packed | None]) -> tuple[PyTree, PyTree]:
            (state, within_limit), (rows, text) = carry, batch
            part, part_targets = constrain(jax.tree.map(lambda x: x[rows], (rollout, targets)), "batch")
            grads, metrics = minibatch_gradients(
                state, part, part_targets, text, within_limit, architecture, config, loss_fn
            )
            within_limit &= ~(metrics["policy/approx_kl"] > (config.algorithm.max_approx_kl or jnp.inf))
            tokens = part_targets.mask.sum() * within_limit
            state, applied = _apply(state, grads, tokens > 0, config, optimizer)
            return (state, within_limit), (metrics | applied, tokens)

        order = _minibatch_rows(state.step_keys()[1], len(scores), config.batch)
        (learned, _), history = _scan(learn, (state, jnp.bool(True)), (order, pretraining))
        metrics = rollout_metrics(rollout, scores.sum(-1), scored, targets, config) | update_metrics(*history)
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
    state: PPOState, grads: PyTree, wanted: Array, config: PPOConfig, optimizer: optax.GradientTransformation | None
) -> tuple[PPOState, Metrics]:
    sound, skipped, metrics = judge(grads, wanted, state.skipped_in_a_row)
    allowed = {"policy": sound & (state.step >= config.critic.warmup_steps), "critic": sound}
    weights, opt_state = {}, {}
    for name, own in optimizers(config, optimizer).items():
        weights[name], opt_state[name] = apply_if(
            allowed[name], own, grads[name], state.trainable[name], state.opt_state[name]
        )
    return constrain_weights(state.replace(**weights, opt_state=opt_state, skipped_in_a_row=skipped)), metrics


def _control_kl(coef: Array, kl: Array, samples: Array, config: KLConfig) -> Array:
    if config.target is None:
        return fixed_kl_coef(coef, kl, samples)
    return adaptive_kl_coef(coef, kl, samples, target=config.target, horizon=config.horizon)

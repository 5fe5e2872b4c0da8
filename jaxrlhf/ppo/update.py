"""Learning from one scored rollout."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.placement import constrain_weights
from jaxrlhf.ops.kl import adaptive_kl_coef, fixed_kl_coef
from jaxrlhf.ppo.advantages import AdvantageFn, make_targets, ppo_advantages, scores_by_token
from jaxrlhf.ppo.config import BatchConfig, KLConfig, PPOConfig
from jaxrlhf.ppo.gradients import Metrics, minibatch_gradients
from jaxrlhf.ppo.loss import LossFn, ppo_loss
from jaxrlhf.ppo.metrics import rollout_metrics, update_metrics
from jaxrlhf.ppo.optimizer import apply_if, make_optimizer
from jaxrlhf.ppo.rollout import Rollout
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.sharding import constrain, on_mesh_of, shard_count


@functools.partial(jax.jit, static_argnames=("architecture", "config", "loss_fn", "advantage_fn", "optimizer"))
def update(
    state: PPOState,
    rollout: Rollout,
    scores: Float[Array, " batch"] | Float[Array, "batch response"],
    architecture: Architecture,
    config: PPOConfig,
    *,
    scored: Bool[Array, " batch"] | None = None,
    loss_fn: LossFn = ppo_loss,
    advantage_fn: AdvantageFn = ppo_advantages,
    optimizer: optax.GradientTransformation | None = None,
) -> tuple[PPOState, Metrics]:
    """KL-penalised rewards, advantages, epochs x minibatches of updates, then the KL controller.

    `scores` has a number for each response or for each token. A row where `scored` is false leaves the loss and every
    statistic. `state` is not donated.
    """
    scores = scores_by_token(jnp.asarray(scores, jnp.float32), rollout.mask)
    scored = jnp.ones(len(scores), bool) if scored is None else jnp.asarray(scored, bool)
    chex.assert_equal_shape([scored, rollout.finished])
    with on_mesh_of(state):
        config.batch.check_divides(len(scores), shard_count("batch"))
        targets = make_targets(rollout, scores, scored, state.kl_coef, config, advantage_fn)

        def learn(state: PPOState, rows: Array) -> tuple[PPOState, tuple[Metrics, Array]]:
            part, part_targets = constrain(jax.tree.map(lambda x: x[rows], (rollout, targets)), "batch")
            grads, metrics = minibatch_gradients(state, part, part_targets, architecture, config, loss_fn)
            tokens = part_targets.mask.sum()
            state, applied = _apply(state, grads, tokens > 0, optimizer or make_optimizer(config))
            return state, (metrics | applied, tokens)

        order = _minibatch_rows(state.step_keys()[1], len(scores), config.batch)
        learned, history = jax.lax.scan(learn, state, order)
        metrics = rollout_metrics(rollout, scores.sum(-1), scored, targets) | update_metrics(*history)
        metrics["kl/coef"] = state.kl_coef
        if optimizer is None:
            metrics["optimizer/learning_rate"] = learned.opt_state.hyperparams["learning_rate"]
        kl_coef = _control_kl(state.kl_coef, metrics["kl/sequence"], scored.sum(), config.kl)
        return constrain_weights(learned.replace(kl_coef=kl_coef, step=state.step + 1)), constrain(metrics)


def _minibatch_rows(key: PRNGKeyArray, rows: int, batch: BatchConfig) -> Int[Array, "updates rows"]:
    """Each epoch deals all rows into minibatches, in an order of its own."""
    order = jnp.tile(jnp.arange(rows), (batch.epochs, 1))
    if batch.minibatches > 1:
        order = jax.random.permutation(key, order, axis=1, independent=True)
    return order.reshape(batch.epochs * batch.minibatches, -1)


def _apply(
    state: PPOState, grads: optax.Updates, has_tokens: Array, optimizer: optax.GradientTransformation
) -> tuple[PPOState, Metrics]:
    norm = optax.tree.norm(grads)
    finite = jnp.isfinite(norm)
    # With no tokens the gradient is zero, but momentum would still move the weights.
    trainable, opt_state = apply_if(finite & has_tokens, optimizer, grads, state.trainable, state.opt_state)
    skipped_in_a_row = jnp.where(finite & has_tokens, 0, state.skipped_in_a_row + ~finite)
    state = state.replace(**trainable, opt_state=opt_state, skipped_in_a_row=skipped_in_a_row)
    return constrain_weights(state), {"optimizer/grad_norm": norm, "optimizer/skipped": ~finite}


def _control_kl(coef: Array, kl: Array, samples: Array, config: KLConfig) -> Array:
    if config.target is None:
        return fixed_kl_coef(coef, kl, samples)
    return adaptive_kl_coef(coef, kl, samples, target=config.target, horizon=config.horizon)

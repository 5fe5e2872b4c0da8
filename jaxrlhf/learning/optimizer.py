"""The default optimiser, and applying any optimiser only to sound gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from jaxrlhf.learning.config import OptimizerConfig


def learning_rate_schedule(settings: OptimizerConfig, updates_per_step: int) -> optax.ScalarOrSchedule:
    """The learning rate as a function of the updates made so far, or a number if it never changes."""
    rate, warmup = settings.learning_rate, settings.warmup_steps * updates_per_step
    if settings.schedule == "constant" and not warmup:
        return rate
    decay = (settings.decay_steps or 1) * updates_per_step
    after = {
        "constant": optax.constant_schedule(rate),
        "linear": optax.linear_schedule(rate, 0.0, decay),
        "cosine": optax.cosine_decay_schedule(rate, decay),
    }
    # Warm-up starts above zero, or the first batch would be wasted.
    return optax.join_schedules([lambda count: rate * (count + 1) / (warmup + 1), after[settings.schedule]], [warmup])


def make_optimizer(settings: OptimizerConfig, updates_per_step: int = 1) -> optax.GradientTransformation:
    """Global-norm clipping, then AdamW. The rate is an array in the state's `hyperparams["learning_rate"]`."""

    def clipped_adamw(learning_rate: float) -> optax.GradientTransformation:
        return optax.chain(
            _clip(settings.max_grad_norm) if settings.max_grad_norm else optax.identity(),
            optax.adamw(
                learning_rate,
                settings.b1,
                settings.b2,
                settings.eps,
                weight_decay=settings.weight_decay,
                mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
            ),
        )

    return optax.inject_hyperparams(clipped_adamw)(learning_rate_schedule(settings, updates_per_step))


def at_update(opt_state: Any, count: ArrayLike) -> Any:
    """The default optimiser's state, with its schedule after `count` updates.

    Left alone, a schedule counts only the updates that were applied, and so falls behind the steps of the run.
    """
    schedules = jax.tree.map(lambda _: jnp.asarray(count, jnp.int32), opt_state.hyperparams_states)
    return opt_state._replace(hyperparams_states=schedules)


def with_schedule_of(optimizer: optax.GradientTransformation, opt_state: Any) -> Any:
    """The default optimiser's state, with the learning rate of a new default `optimizer` and its own moments."""
    fresh: Any = optimizer.init({})
    return opt_state._replace(hyperparams=fresh.hyperparams, hyperparams_states=fresh.hyperparams_states)


def _clip(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` with the norm given, and a product for its quotient: no pass over the gradients."""

    def update(grads: PyTree, state: PyTree, params: PyTree, *, norm: Array) -> tuple[PyTree, PyTree]:
        return optax.tree.scale(jnp.minimum(1, limit / norm), grads), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def apply_if(
    sound: Bool[Array, ""], optimizer: optax.GradientTransformation, grads: PyTree, params: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree]:
    """The updated weights and optimiser state if `sound`, otherwise both as they were, however often that happens."""
    jitted = jax.jit(optax.with_extra_args_support(optimizer).update)  # So that it is traced once.
    update = functools.partial(jitted, grads, norm=optax.tree.norm(grads))
    # The weights' update reads the old state, which XLA would therefore copy. In turn, both are written in place.
    done, new_params = _map_if(sound, lambda x: optax.apply_updates(x, update(opt_state, x)[0]), params)
    return new_params, _map_if(done, lambda x: update(x, params)[1], opt_state)[1]


def _map_if(wanted: Array, function: Callable[[PyTree], PyTree], tree: PyTree) -> tuple[Array, PyTree]:
    """The flag that it returns is `wanted` again, but known only once the work is done."""
    return jax.lax.cond(wanted, lambda x: (True, function(x)), lambda x: (False, x), tree)


def judge(
    grads: PyTree, wanted: Bool[Array, ""], skipped_in_a_row: Int[Array, ""]
) -> tuple[Array, Array, dict[str, Array]]:
    """Whether to apply `grads`, the new count of updates in a row that were not finite, and metrics.

    An update with no tokens is not `wanted`: its gradient is zero, but momentum would still move the weights.
    """
    norm = optax.tree.norm(grads)
    finite = jnp.isfinite(norm)
    count = jnp.where(finite & wanted, 0, skipped_in_a_row + ~finite)
    return finite & wanted, count, {"optimizer/grad_norm": norm, "optimizer/skipped": ~finite}

"""The default optimiser, and applying any optimiser only to sound gradients."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int, PyTree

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
            optax.clip_by_global_norm(settings.max_grad_norm) if settings.max_grad_norm else optax.identity(),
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


def apply_if(
    sound: Bool[Array, ""], optimizer: optax.GradientTransformation, grads: PyTree, params: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree]:
    """The updated weights and optimiser state if `sound`, otherwise both as they were, however often that happens."""
    updates, new_state = optimizer.update(grads, opt_state, params)
    new = (optax.apply_updates(params, updates), new_state)
    return jax.tree.map(lambda new, old: jnp.where(sound, new, old), new, (params, opt_state))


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

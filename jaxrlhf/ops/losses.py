"""Loss terms, token by token. The caller takes the one masked mean, over the whole minibatch."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.ops.kl import MAX_LOG_RATIO, k1
from jaxrlhf.ops.masks import masked


def importance_ratio(logprobs: Float[Array, "*shape"], old_logprobs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """exp(logprobs - old_logprobs), capped at exp(20)."""
    return jnp.exp(jnp.minimum(k1(logprobs, old_logprobs), MAX_LOG_RATIO))


def clipped_policy_loss(
    logprobs: Float[Array, "*shape"],
    old_logprobs: Float[Array, "*shape"],
    advantages: Float[Array, "*shape"],
    clip: float,
    *,
    clip_high: float | None = None,
    dual_clip: float | None = None,
) -> tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]:
    """-min(ratio A, clip(ratio, 1 - clip, 1 + clip_high) A), and where a clipped term is the one in force.

    `clip_high` is `clip` by default. With `dual_clip`, the loss where A < 0 is at most -dual_clip A.
    """
    chex.assert_equal_shape([logprobs, advantages])
    ratio = importance_ratio(logprobs, old_logprobs)
    loss, clipped = _pessimistic(-advantages * ratio, -advantages * jnp.clip(ratio, 1 - clip, 1 + (clip_high or clip)))
    if dual_clip is None:
        return loss, clipped
    capped = (advantages < 0) & (ratio > dual_clip)
    return jnp.where(capped, -dual_clip * advantages, loss), clipped | capped


def sequence_logprobs(
    logprobs: Float[Array, "batch response"],
    old_logprobs: Float[Array, "batch response"],
    mask: Bool[Array, "batch response"],
) -> Float[Array, "batch response"]:
    """Log-probs whose ratio to the old ones is the geometric mean of the response's, each with its own gradient."""
    log_ratio = k1(logprobs, old_logprobs)
    mean = masked(log_ratio, mask).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    return logprobs + jax.lax.stop_gradient(mean - log_ratio)


def loss_weights(
    mask: Bool[Array, "batch response"], denominator: str, max_new_tokens: int | None = None
) -> Float[Array, "batch response"]:
    """Each token's share of the loss. Rows with no tokens do not count.

    token: 1 / all tokens; sequence: 1 / (rows x the row's tokens); constant: 1 / (rows x `max_new_tokens`),
    which by default is the width of the mask.
    """
    mask = jnp.asarray(mask, bool)
    chex.assert_rank(mask, 2)
    rows = mask.any(-1).sum()
    counts = {
        "token": mask.sum(),
        "sequence": rows * mask.sum(-1, keepdims=True),
        "constant": rows * float(max_new_tokens or mask.shape[1]),
    }
    return mask / jnp.maximum(counts[denominator], 1)


def pairwise_loss(
    chosen: Float[Array, "*shape"], rejected: Float[Array, "*shape"], centering: float = 0.0
) -> Float[Array, "*shape"]:
    """Bradley-Terry's -log sigmoid(chosen - rejected), plus centering (chosen + rejected)^2, which fixes the zero."""
    chex.assert_equal_shape([chosen, rejected])
    return jax.nn.softplus(rejected - chosen) + centering * (chosen + rejected) ** 2


def clipped_value_loss(
    values: Float[Array, "*shape"],
    old_values: Float[Array, "*shape"],
    returns: Float[Array, "*shape"],
    clip: float | None,
) -> tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]:
    """max((V - R)^2, (clip(V, old - clip, old + clip) - R)^2) / 2, and where the clipped term is the one in force.

    With `clip=None` it is (V - R)^2 / 2.
    """
    chex.assert_equal_shape([values, old_values, returns])
    clipped = values if clip is None else jnp.clip(values, old_values - clip, old_values + clip)
    return _pessimistic(0.5 * (values - returns) ** 2, 0.5 * (clipped - returns) ** 2)


def entropy_bonus(entropy: Float[Array, "*shape"], coef: float) -> Float[Array, "*shape"]:
    """-coef H: added to a loss, it rewards entropy."""
    chex.assert_rank(coef, 0)
    return -coef * entropy


def _pessimistic(plain: Array, clipped: Array) -> tuple[Array, Array]:
    in_force = clipped > plain
    return jnp.where(in_force, clipped, plain), in_force

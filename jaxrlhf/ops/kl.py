"""Estimators of KL(policy || reference), the KL-penalised reward, and the controllers of its coefficient."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrlhf.ops.masks import last_true, masked

MAX_LOG_RATIO = 20.0
"""Past this, ratios stop growing exponentially: exp(20) and its square are still far from float32's limit."""

_ROUNDING = 1e-5
_MAX_CONTROLLER_ERROR = 0.2


def k1(logprobs: Float[Array, "*shape"], ref_logprobs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """log p - log q. Unbiased, and the one estimator that gives the KL's gradient as part of a reward."""
    chex.assert_equal_shape([logprobs, ref_logprobs])
    return jnp.subtract(logprobs, ref_logprobs)


def k2(logprobs: Float[Array, "*shape"], ref_logprobs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """(log p - log q)^2 / 2. As a loss on samples from p, its expected gradient is that of KL(p || q)."""
    return 0.5 * k1(logprobs, ref_logprobs) ** 2


def k3(logprobs: Float[Array, "*shape"], ref_logprobs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """q/p - 1 - log(q/p). Unbiased and never negative; as a loss, its expected gradient is that of KL(q || p).

    Past log(q/p) = 20 it follows its tangent, so it stays finite and still pulls towards the reference.
    """
    log_ratio = -k1(logprobs, ref_logprobs)
    bounded = jnp.where(log_ratio < MAX_LOG_RATIO, log_ratio, MAX_LOG_RATIO)
    return jnp.expm1(bounded) * (1 + (log_ratio - bounded)) - bounded


def exact_kl(
    logprobs: Float[Array, "*shape vocab"], ref_logprobs: Float[Array, "*shape vocab"]
) -> Float[Array, "*shape"]:
    """sum(p (log p - log q)) over the last axis. An impossible entry holds -inf in `logprobs`, or zero in both.

    Only rounding is clamped to zero: a clearly negative result means unnormalised input, and is left to be seen.
    """
    log_ratio = jnp.where(jnp.isneginf(logprobs), 0.0, k1(logprobs, ref_logprobs))
    kl = jnp.sum(jnp.exp(logprobs) * log_ratio, -1)
    return jnp.where((kl < 0) & (kl > -_ROUNDING), 0.0, kl)


def kl_penalized_rewards(
    scores: Float[Array, " batch"],
    logprobs: Float[Array, "batch response"],
    ref_logprobs: Float[Array, "batch response"],
    mask: Bool[Array, "batch response"],
    kl_coef: Float[ArrayLike, ""],
) -> Float[Array, "batch response"]:
    """r[t] = -kl_coef (logprobs[t] - ref_logprobs[t]), plus the score on the row's last token; zero off the mask."""
    scores, logprobs, ref_logprobs = (jnp.asarray(x, jnp.float32) for x in (scores, logprobs, ref_logprobs))
    chex.assert_rank([scores, logprobs, jnp.asarray(kl_coef)], [1, 2, 0])
    chex.assert_equal_shape_prefix([scores, logprobs], 1)
    penalties = kl_coef * masked(k1(logprobs, ref_logprobs), mask)
    return jnp.where(last_true(mask), scores[:, None], 0.0) - penalties


def fixed_kl_coef(coef: Float[Array, ""], kl: Float[Array, ""], samples: ArrayLike) -> Float[Array, ""]:
    """The fixed controller: coef' = coef, whatever the KL."""
    chex.assert_rank([coef, kl, samples], 0)
    return jnp.asarray(coef)


def adaptive_kl_coef(
    coef: Float[Array, ""], kl: Float[Array, ""], samples: ArrayLike, *, target: float, horizon: float
) -> Float[Array, ""]:
    """The adaptive controller: coef' = coef (1 + clip(kl / target - 1, -0.2, 0.2) samples / horizon).

    A KL that is not finite leaves the coefficient as it is.
    """
    chex.assert_rank([coef, kl, samples], 0)
    error = jnp.clip(kl / target - 1, -_MAX_CONTROLLER_ERROR, _MAX_CONTROLLER_ERROR)
    return jnp.where(jnp.isfinite(kl), coef * (1 + error * samples / horizon), coef)

"""A ridge regression that learns from a stream of batches, and chooses its own penalty.

It keeps running covariances, and one solution for each of several penalties. Every new batch first tests those
solutions, which have not seen it, and only then joins the covariances. The solution with the least error in these tests
is the one in use. One candidate is a constant, so the regression does not go on fitting noise.

There is no learning rate, and the result does not depend on the scale of the features or of the targets.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.01)
"""In units of each feature's variance."""

_COVARIANCE_DECAY = 0.95
_ERROR_DECAY = 0.9
_MEAN_DECAY = 0.5
"""Means move fastest while a policy learns, and take few samples to estimate, so they have the shortest memory."""

_VARIANCE_FLOOR = 1e-4
"""Of a feature's squared mean. Below it, a feature's variance may be only rounding."""
_SOLVER_ITERATIONS = 64
_EXACT = jax.lax.Precision.HIGHEST


class Moments(NamedTuple):
    """Weighted sums over samples (x, y). Those of the parts of a batch add up to those of the batch."""

    weight: Float[Array, ""]
    x: Float[Array, " features"]
    y: Float[Array, ""]
    xx: Float[Array, "features features"]
    xy: Float[Array, " features"]


class Ridge(NamedTuple):
    """The state of the regression."""

    batches: Float[Array, ""]
    mean_x: Float[Array, " features"]
    mean_y: Float[Array, ""]
    covariance: Float[Array, "features features"]
    """Of the features. Each batch counts about its own mean, so that a drift is not taken for signal."""
    cross_covariance: Float[Array, " features"]
    """Of each feature with the target."""
    slopes: Float[Array, "candidates features"]
    """Zeros for the constant, then the solution for each of `PENALTIES`."""
    errors: Float[Array, " candidates"]
    """Each candidate's recent squared error on batches that it had not seen, less the constant's."""


def init_ridge(features: int) -> Ridge:
    candidates = 1 + len(PENALTIES)
    shapes = [(), (features,), (), (features, features), (features,), (candidates, features), (candidates,)]
    return Ridge(*(jnp.zeros(shape, jnp.float32) for shape in shapes))


def zero_moments(ridge: Ridge) -> Moments:
    """Those of no samples."""
    scalar, vector = jnp.zeros_like(ridge.mean_y), jnp.zeros_like(ridge.mean_x)
    return Moments(scalar, vector, scalar, jnp.zeros_like(ridge.covariance), vector)


def ridge_moments(
    ridge: Ridge, x: Float[Array, "*samples features"], y: Float[Array, "*samples"], weights: Float[Array, "*samples"]
) -> Moments:
    """What `update_ridge` needs to know of these samples. Those of weight zero may hold anything."""
    chex.assert_equal_shape([x[..., 0], y, weights])
    # Sums about the last means lose less to rounding than sums about zero.
    x = jnp.where(weights[..., None] > 0, x.astype(jnp.float32) - ridge.mean_x, 0.0)
    y = jnp.where(weights > 0, y - ridge.mean_y, 0.0)
    weighted = x * weights[..., None]
    samples = tuple(range(y.ndim))
    return Moments(
        weight=weights.sum(),
        x=weighted.sum(samples),
        y=(weights * y).sum(),
        xx=jnp.tensordot(weighted, x, (samples, samples), precision=_EXACT),
        xy=(weighted * y[..., None]).sum(samples),
    )


def update_ridge(ridge: Ridge, moments: Moments) -> Ridge:
    """Tests the candidates on a batch, then refits them with it. One that is empty or not finite changes nothing."""
    x, y, xx, xy = (total / moments.weight for total in moments[1:])
    covariance = xx - jnp.outer(x, x)
    cross_covariance = xy - x * y

    # Var(y - w.x) - Var(y) = w.(Cov(x) w - 2 Cov(x, y))
    spread = jnp.matmul(ridge.slopes, covariance, precision=_EXACT)
    errors = (ridge.slopes * (spread - 2 * cross_covariance)).sum(-1)

    batches = ridge.batches + 1

    def average(old: Array, new: Array, decay: float) -> Array:
        """An exponential moving average, without the bias towards its start."""
        return old + (new - old) * (1 - decay) / (1 - decay**batches)

    updated = ridge._replace(
        batches=batches,
        mean_x=average(ridge.mean_x, ridge.mean_x + x, _MEAN_DECAY),
        mean_y=average(ridge.mean_y, ridge.mean_y + y, _MEAN_DECAY),
        covariance=average(ridge.covariance, covariance, _COVARIANCE_DECAY),
        cross_covariance=average(ridge.cross_covariance, cross_covariance, _COVARIANCE_DECAY),
        errors=average(ridge.errors, errors, _ERROR_DECAY),
    )
    updated = updated._replace(slopes=_solve(updated))
    finite = jnp.stack([jnp.isfinite(array).all() for array in updated]).all()
    return jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, ridge)


def ridge_solution(ridge: Ridge) -> tuple[Float[Array, " features"], Float[Array, ""]]:
    """The slope and intercept of the best candidate."""
    slope = ridge.slopes[jnp.argmin(ridge.errors)]
    return slope, ridge.mean_y - (slope * ridge.mean_x).sum()


def _solve(ridge: Ridge) -> Float[Array, "candidates features"]:
    """Solves (covariance + penalty x variances) slope = cross_covariance, for each penalty.

    Conjugate gradients need only matrix products, which every device does well, and can start from the last solution.
    """
    variances = jnp.maximum(jnp.diag(ridge.covariance), 0) + _VARIANCE_FLOOR * ridge.mean_x**2 + 1e-12

    def solve(penalty: Array, start: Array) -> Array:
        def system(slope: Array) -> Array:
            return jnp.matmul(ridge.covariance, slope, precision=_EXACT) + penalty * variances * slope

        return jax.scipy.sparse.linalg.cg(
            system, ridge.cross_covariance, start, maxiter=_SOLVER_ITERATIONS, M=lambda residual: residual / variances
        )[0]

    return ridge.slopes.at[1:].set(jax.vmap(solve)(jnp.array(PENALTIES), ridge.slopes[1:]))

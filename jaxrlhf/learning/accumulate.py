"""Sums over the passes of a batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from jaxrlhf.models.placement import constrain_weights

Metrics = dict[str, Array]


def sum_over_passes(function: Callable[[PyTree], PyTree], passes: PyTree, count: ArrayLike) -> PyTree:
    """The float32 sum of `function` over the first `count` of `passes`, which are stacked on a leading axis.

    `count` may be known only at run time: passes that hold only padding then cost nothing, and nothing recompiles.
    """
    function = jax.jit(function)  # So that it is traced once, for its shapes and for the loop.

    def nth(index: ArrayLike) -> PyTree:
        return jax.tree.map(lambda x: jnp.asarray(x)[index], passes)

    def add(index: ArrayLike, total: PyTree) -> PyTree:
        return constrain_weights(optax.tree.add(total, function(nth(index))))

    if isinstance(count, int) and count == 1:  # Then no sum need be held beside the activations.
        return constrain_weights(optax.tree.cast(function(nth(0)), jnp.float32))
    zeros = optax.tree.zeros_like(jax.eval_shape(function, nth(0)), jnp.float32)
    return jax.lax.fori_loop(0, count, add, zeros)

"""A differentiable map over chunks whose number is known only at run time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, PyTree

ChunkFunction = Callable[[Array, Array, PyTree, PyTree], PyTree]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_chunks(
    function: ChunkFunction, weight: Array, chunks: Array, fixed: PyTree, extras: PyTree, count: Array
) -> PyTree:
    """Stacks `function(weight, chunks[i], fixed, extras[i])` for i below `count`, and zeros after that.

    Gradients reach `weight` and `chunks` only. The backward pass recomputes each chunk, so only one chunk's
    intermediates ever exist. JAX cannot reverse a loop of unknown length by itself, hence the custom rule.
    """

    def run(index: Array, results: PyTree) -> PyTree:
        result = function(weight, chunks[index], fixed, _nth(extras, index))
        return jax.tree.map(lambda stack, x: stack.at[index].set(x), results, result)

    shapes = jax.eval_shape(function, weight, chunks[0], fixed, _nth(extras, 0))
    return jax.lax.fori_loop(0, count, run, jax.tree.map(lambda x: jnp.zeros((len(chunks), *x.shape), x.dtype), shapes))


def _nth(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _forward(function: ChunkFunction, *primals: PyTree) -> tuple[PyTree, PyTree]:
    arguments = custom_vjp_primal_tree_values(primals)
    return map_chunks(function, *arguments), arguments


def _backward(function: ChunkFunction, arguments: PyTree, cotangents: PyTree) -> tuple[Any, ...]:
    (weight, chunks, fixed, extras, count), cotangents = arguments, jax.tree.leaves(cotangents)
    live = [index for index, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)]  # The others cost nothing.

    def run(index: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        def outputs(weight: Array, chunk: Array) -> list[Array]:
            results = jax.tree.leaves(function(weight, chunk, fixed, _nth(extras, index)))
            return [results[n] for n in live]

        of_weight, of_chunk = jax.vjp(outputs, weight, chunks[index])[1]([cotangents[n][index] for n in live])
        return grads[0] + of_weight, grads[1].at[index].set(of_chunk)

    of_weight, of_chunks = jax.lax.fori_loop(
        0, count, run, (jnp.zeros_like(weight, jnp.float32), jnp.zeros_like(chunks))
    )
    return of_weight.astype(weight.dtype), of_chunks, None, None, None


map_chunks.defvjp(_forward, _backward, symbolic_zeros=True)

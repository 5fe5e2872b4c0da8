"""Matrix products."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float


def matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """TPUs and GPUs round float32 operands unless they are asked not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(
    x: Float[Array, "*shape inputs"], kernel: Float[Array, "inputs outputs"], dtype: DTypeLike | None = None
) -> Float[Array, "*shape outputs"]:
    """x kernel. JAX's own gradient transposes the cotangent, and XLA's CPU backend then recomputes it out of order."""
    return jnp.dot(x, kernel, precision=matmul_precision(kernel.dtype), preferred_element_type=dtype)


def _backward(_: DTypeLike | None, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    precision, cotangent = matmul_precision(kernel.dtype), cotangent.astype(jnp.result_type(x, kernel))
    rows, cotangent = jax.lax.optimization_barrier([y.reshape(-1, y.shape[-1]) for y in (x, cotangent)])
    of_x = jnp.dot(cotangent, kernel.T, precision=precision).reshape(x.shape)
    of_kernel = jax.lax.dot_general(rows, cotangent, (((0,), (0,)), ((), ())), precision)
    return of_x.astype(x.dtype), of_kernel.astype(kernel.dtype)


product.defvjp(lambda x, kernel, dtype: (product(x, kernel, dtype), (x, kernel)), _backward)

"""Checksums of arrays, computed on the devices that hold them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, UInt32

from jaxrlhf import hosts

_MIXER = 0x9E3779B1


def checksums(tree: PyTree) -> dict[str, int]:
    """Each array's, by its path. They are the same on any mesh and backend. All hosts must call this."""
    sums = {
        jax.tree_util.keystr(path, simple=True, separator="."): _checksum(x)
        for path, x in jax.tree.leaves_with_path(tree)
    }
    return {name: int(value) for name, value in hosts.fetch(sums).items()}


def compile_checksums(tree: PyTree) -> None:
    """Compiles what `checksums` needs, so that a save in the middle of a run does not have to."""
    checksums(list({(x.shape, x.dtype, x.sharding): x for x in jax.tree.leaves(tree)}.values()))


@jax.jit
def _checksum(array: Array) -> UInt32[Array, ""]:
    """The sum, modulo 2^32, of each element's bits times an odd number that depends on its place.

    An odd factor loses no bit, so any change to one element changes the sum.
    """
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.dtype.itemsize, 4)}")
    place = jnp.uint32(0)
    for axis in range(array.ndim):
        place = (place + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) + 1) * jnp.uint32(_MIXER)
        place ^= place >> 15
    return (array.astype(jnp.uint32) * (place | 1)).sum(dtype=jnp.uint32)

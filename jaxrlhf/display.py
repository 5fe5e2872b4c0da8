"""How states and rollouts print."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree


def summarize(record: Any) -> str:
    """A `repr` for a dataclass of arrays: a line for each field, with no weights fetched or printed."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.repr}
    lines = [f"  {name}: {_describe(value)}" for name, value in fields.items() if value is not None]
    return "\n".join([f"{type(record).__name__}(", *lines, ")"])


def _describe(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
        return repr(tree)
    concrete = [x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    if any(x.is_deleted() for x in concrete):
        return "donated to a step; use the state that it returned"
    if hasattr(tree, "_asdict"):
        return ", ".join(f"{name} {_describe(x)}" for name, x in tree._asdict().items())
    if tree is not leaves[0]:
        numbers, size = sum(x.size for x in leaves), sum(x.size * x.dtype.itemsize for x in leaves)
        return f"{numbers:,} numbers in {len(leaves)} arrays, {size / 2**20:,.1f} MB"
    kind = f"{tree.dtype}{list(tree.shape)}"
    if not concrete or not tree.is_fully_addressable or not tree.size:
        return kind
    values = np.asarray(tree, np.float64)
    return f"{kind} from {values.min():.6g} to {values.max():.6g}" if tree.ndim else f"{values:.7g}"

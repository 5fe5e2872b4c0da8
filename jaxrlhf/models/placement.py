"""The logical axes of every weight, and so its place on a mesh."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import DTypeLike, PyTree

from jaxrlhf.sharding import TRAINING, Axes, Rules, constrain, partition

_MATRIX_AXES: dict[str, Axes] = {
    "tokens": ("vocab", "embed"),
    "unembed": ("vocab", "embed"),
    "positions": (None, "embed"),
    "query": ("embed", "heads"),
    "key": ("embed", "heads"),
    "value": ("embed", "heads"),
    "output": ("heads", "embed"),
    "gate": ("embed", "mlp"),
    "up": ("embed", "mlp"),
    "down": ("mlp", "embed"),
    "pooler": ("embed", None),
}
"""By the name of the module that owns the matrix. Vectors are small, and every device keeps them whole."""


def _axes(path: tuple[Any, ...], leaf: Any) -> Axes:
    # Only the end of the path counts, so an optimiser's moments are placed as the weights that they follow.
    module, name = (jax.tree_util.keystr(part, simple=True) for part in (path[-2:-1], path[-1:]))
    if leaf.ndim != 2 or module not in _MATRIX_AXES:
        return ()
    inputs, outputs = _MATRIX_AXES[module]
    return (None if name == "lora_b" else inputs, None if name == "lora_a" else outputs)


def weight_shardings(tree: PyTree, mesh: Mesh | AbstractMesh, rules: Rules = TRAINING) -> PyTree:
    """The sharding of each leaf of weights, or of a state that holds weights."""
    return jax.tree.map_with_path(
        lambda path, x: NamedSharding(mesh, partition(x.shape, _axes(path, x), mesh, rules)), tree
    )


def constrain_weights(tree: PyTree, rules: Rules = TRAINING) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: constrain(x, *_axes(path, x), rules=rules), tree)


def cast_weights(tree: PyTree, dtype: DTypeLike, rules: Rules = TRAINING) -> PyTree:
    """Casts before it reshards, so that what travels is the smaller copy."""
    return constrain_weights(constrain_weights(jax.tree.map(lambda x: x.astype(dtype), tree)), rules)

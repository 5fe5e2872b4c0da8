"""Orbax checkpoints of a tree of arrays."""

from pathlib import Path

import jax
import orbax.checkpoint as ocp
from jaxtyping import PyTree


class Checkpoints:
    """Saves run in the background, and a checkpoint gets its name only once it is whole."""

    def __init__(self, folder: Path, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.absolute(), options=options)

    @property
    def latest(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, tree: PyTree) -> None:
        if step > self.latest:
            self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)

    def restore(self, tree: PyTree) -> PyTree:
        """The newest checkpoint, sharded as `tree` is, whose buffers it frees first."""
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
        jax.tree.map(lambda x: x.delete(), tree)
        return self._manager.restore(self.latest, args=ocp.args.StandardRestore(abstract))

    def close(self) -> None:
        self._manager.close()

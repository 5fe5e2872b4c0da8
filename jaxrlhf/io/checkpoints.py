"""Orbax checkpoints of a tree of arrays."""

import contextlib
from collections.abc import Iterator

import jax
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from jaxrlhf.errors import TrainingError, first_line


class Checkpoints:
    """Saves run in the background. One counts only once it is whole, and only then is an older one deleted."""

    def __init__(self, folder: str, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._folder, self._manager = folder, ocp.CheckpointManager(folder, options=options)
        self.latest: int = self._manager.latest_step() or 0
        """The step of the newest checkpoint, even if it is still being written; or 0."""
        self.count = len(self._manager.all_steps())

    def save(self, step: int, tree: PyTree) -> None:
        """Returns once `tree` is copied, so that it may be donated."""
        if step > self.latest:
            with self._writing():
                self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)
            self.latest = step

    def restore(self, tree: PyTree) -> PyTree:
        """The newest checkpoint, sharded as `tree` is, whose buffers it frees first."""
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
        jax.tree.map(lambda x: x.delete(), tree)
        try:
            return self._manager.restore(self.latest, args=ocp.args.StandardRestore(abstract))
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax raises bare Exceptions.
            raise TrainingError(
                f"cannot restore {self._folder}/{self.latest}: {first_line(error)[:300]}. Resume with the optimiser "
                "that wrote it; if it is damaged, remove it to use the one before"
            ) from error

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        with self._writing():
            self._manager.check_for_errors()

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = first_line(error).split(" [source locations")[0]
            raise TrainingError(f"cannot write a checkpoint (earlier ones are intact): {cause}") from error

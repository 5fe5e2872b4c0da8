"""Orbax checkpoints of a tree of arrays."""

import contextlib
from collections.abc import Iterator

import jax
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from jaxrlhf.errors import Interrupted, TrainingError, first_line
from jaxrlhf.io.checksums import checksums


class Checkpoints:
    """Saves run in the background. One counts only once it is whole, and only then is an older one deleted."""

    def __init__(self, folder: str, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._folder = folder
        try:
            self._manager = ocp.CheckpointManager(folder, options=options)
        except (KeyError, TypeError, ValueError) as error:  # It reads every checkpoint's metadata.
            raise TrainingError(
                f"cannot read the checkpoints in {folder}: {first_line(error)[:300]}. If the _CHECKPOINT_METADATA of "
                "one is damaged, remove that checkpoint's folder to go on from the one before"
            ) from error
        self.latest: int = self._manager.latest_step() or 0
        """The step of the newest checkpoint, even if it is still being written; or 0."""
        self.count = len(self._manager.all_steps())
        """How many there were at the start."""

    def save(self, step: int, tree: PyTree) -> None:
        """Returns once `tree` is copied, so that it may be donated."""
        if step > self.latest:
            metadata = {"checksums": checksums(tree)}
            with self._writing():
                self._manager.save(step, args=ocp.args.StandardSave(tree), force=True, custom_metadata=metadata)
            self.latest = step

    def restore(self, tree: PyTree) -> PyTree:
        """The newest checkpoint, sharded as `tree` is, whose buffers it frees first."""
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
        jax.tree.map(lambda x: x.delete(), tree)
        try:
            restored = self._manager.restore(self.latest, args=ocp.args.StandardRestore(abstract))
            metadata = self._manager.metadata(self.latest).custom_metadata or {}
        except jax.errors.JaxRuntimeError, Interrupted:
            raise
        except Exception as error:  # Orbax raises bare Exceptions.
            raise self._damaged(first_line(error)[:300]) from error
        if "checksums" in metadata:  # Format 1 has none.
            for name, found in checksums(restored).items():
                if metadata["checksums"].get(name) != found:
                    raise self._damaged(f"{name} does not match its checksum")
        return restored

    @property
    def any_whole(self) -> bool:
        return bool(self.count) or (bool(self.latest) and not self._manager.is_saving_in_progress())

    def _damaged(self, cause: str) -> TrainingError:
        earlier = [step for step in self._manager.all_steps() if step < self.latest]
        advice = "there is no earlier one: restore it from a copy, or choose another output_dir"
        if earlier:
            advice = f"remove that folder to go on from step {max(earlier)}"
        return TrainingError(f"cannot restore {self._folder}/{self.latest}: {cause}. If it is damaged, {advice}")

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

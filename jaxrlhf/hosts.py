"""Several processes as one run: connecting them, sharing small values, and failing together.

Every function here but `connect` must be called by all hosts, in the same order. With one host they cost nothing.
"""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jaxrlhf import exiting
from jaxrlhf.errors import InputError, Interrupted, TrainingError, first_line
from jaxrlhf.stopping import reclaim_signals

_ERRORS = {kind.__name__: kind for kind in (InputError, Interrupted, TrainingError)}
_BLOCK_BYTES = 2**16
_GRACE_SECONDS = 300


def connect(coordinator: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Joins the other hosts: by address, or as found under Slurm or on a TPU pod. Call it before any JAX computation.

    Anywhere else it does nothing, and contacts nothing.
    """
    given = [value is not None for value in (coordinator, count, index)]
    if any(given) and not (coordinator and ":" in coordinator and count and index is not None and 0 <= index < count):
        raise InputError("give --coordinator HOST:PORT, --hosts N and --host-index (0 to N - 1) together")
    if jax.distributed.is_initialized():
        return
    if all(given):
        jax.distributed.initialize(coordinator, count, index, cluster_detection_method="deactivate")
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(cluster_detection_method="slurm")
    elif importlib.util.find_spec("libtpu"):
        try:
            jax.distributed.initialize()  # JAX asks the metadata server only if it has found TPU chips.
        except (ValueError, RuntimeError) as error:
            # There is no cluster, or JAX is in use already, as in a notebook on one TPU VM.
            if not isinstance(error, ValueError) and "must be called before" not in str(error):
                raise
    reclaim_signals()  # JAX has taken SIGTERM for a notice of preemption, which would stop nothing here.


def is_first() -> bool:
    """Whether this is the host that writes logs."""
    return jax.process_index() == 0


def own_share(count: int) -> range:
    """This host's part of `count` items. The parts, in the order of the hosts, are all the items in order."""
    index, hosts = jax.process_index(), jax.process_count()
    return range(count * index // hosts, count * (index + 1) // hosts)


def fetch(tree: PyTree) -> PyTree:
    """Whole NumPy copies of arrays, even of those that other hosts hold parts of."""

    def whole(x: Any) -> np.ndarray:
        spread = isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)
        return multihost_utils.process_allgather(x, tiled=True) if spread else np.asarray(x)

    return jax.tree.map(whole, tree)


def gather(value: Any = None) -> list[Any]:
    """Each host's `value`, of JSON's types, in order. If a host has failed instead, raises its error."""
    messages = _exchange({"value": value})
    for host, message in enumerate(messages):
        if "error" in message:
            raise known_to_all(_ERRORS.get(message["kind"], TrainingError)(f"host {host}: {message['error']}"))
    return [message["value"] for message in messages]


def concatenate(items: list[Any]) -> list[Any]:
    return [item for part in gather(items) for item in part]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error on one host in this block is raised on all, at their next `gather` or at the block's end.

    So host work that can fail must be followed by one of those before the next computation on the mesh.
    """
    try:
        yield
    except Exception as error:
        if jax.process_count() > 1 and not hasattr(error, "hosts_know"):
            known = type(error).__name__ in _ERRORS
            text = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
            with contextlib.nullcontext() if known else _exit_if_stuck(text):
                _exchange({"error": text, "kind": type(error).__name__})
            known_to_all(error)
        raise
    gather()


def known_to_all(error: Exception) -> Exception:
    """Marks an error that every host raises by itself, so that `together` does not pass it on."""
    vars(error)["hosts_know"] = True
    return error


@contextlib.contextmanager
def _exit_if_stuck(message: str) -> Iterator[None]:
    """After a device's failure, the others may wait inside a computation. JAX ends them once this host is gone."""

    def leave() -> None:
        os._exit(exiting.report(TrainingError(message)))

    timer = threading.Timer(_GRACE_SECONDS, leave)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    if jax.process_count() == 1:
        return [message]
    data = msgpack.packb(message, default=str, unicode_errors="replace")
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    blocks = np.zeros((-(-sizes.max() // _BLOCK_BYTES), _BLOCK_BYTES), np.uint8)  # One shape, so one compilation.
    blocks.flat[: len(data)] = np.frombuffer(data, np.uint8)
    received = np.concatenate([multihost_utils.process_allgather(block) for block in blocks], 1)
    return [
        msgpack.unpackb(row[:size].tobytes(), strict_map_key=False) for row, size in zip(received, sizes, strict=True)
    ]

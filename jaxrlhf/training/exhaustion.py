"""Naming what ran out: the disk, or the devices' memory."""

import contextlib
import errno
import os
from collections.abc import Iterator

import jax

from jaxrlhf.errors import InputError, TrainingError, first_line

_DISK_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


@contextlib.contextmanager
def naming_what_ran_out(output_dir: str) -> Iterator[None]:
    """XLA and TensorStore both say RESOURCE_EXHAUSTED, the one of memory and the other of storage."""
    try:
        yield
    except InputError:
        raise
    except (jax.errors.JaxRuntimeError, OSError, TrainingError, ValueError) as error:
        text = str(error)
        if cause := next((cause for cause in _DISK_FULL if cause in text), None):
            place = getattr(error, "filename", None) or output_dir
            raise TrainingError(
                f"the disk is full ({cause}) while writing {place}; earlier checkpoints are intact, so free some "
                "space and run the same command again"
            ) from error
        if isinstance(error, OSError | TrainingError):
            raise
        if "tensorstore" in text:
            raise TrainingError(f"cannot write to {output_dir}: {first_line(error).split(' [')[0]}") from error
        if "RESOURCE_EXHAUSTED" not in text and "Out of memory" not in text:
            raise
        raise TrainingError(
            "out of device memory. Set compute.remat=true, lower compute.microbatch_tokens, compute.logit_tokens or "
            "batch.prompts, or raise mesh.tensor; `jaxrlhf plan` shows what takes the room. "
            f"({first_line(error)[:200]})"
        ) from error

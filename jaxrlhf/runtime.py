"""Settings of the process that a run depends on for its speed."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform

import jax

from jaxrlhf.compilation_cache import use_compilation_cache

_MALLOC_SETTINGS = {"M_ARENA_MAX": (-8, 1), "M_MMAP_MAX": (-4, 0), "M_TRIM_THRESHOLD": (-1, -1)}


@functools.cache
def prepare_process() -> None:
    keep_freed_memory()
    use_compilation_cache()


def keep_freed_memory() -> None:
    """On the CPU backend, has glibc reuse large blocks instead of returning them to the system.

    XLA allocates its scratch memory anew for every program and large product. Having the system map and zero those
    pages each time takes a quarter of a step. It must come before JAX starts its threads, so it cannot ask JAX
    for the backend.
    """
    has_plugin = importlib.metadata.entry_points(group="jax_plugins") or importlib.util.find_spec("libtpu")
    if platform.libc_ver()[0] == "glibc" and (not has_plugin or jax.config.values["jax_platforms"] == "cpu"):
        for parameter, value in _MALLOC_SETTINGS.values():
            ctypes.CDLL(None).mallopt(parameter, value)
        # All threads now share one lock for memory. The tokenizer's would fight over it, and be slower than one alone.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def release_freed_memory() -> None:
    """Gives back what loading and compiling left in the heap, in pieces too small for a step to reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

"""Keeping compiled programs between processes."""

import contextlib
from compression import zstd
from pathlib import Path

import filelock
import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_CACHE_BYTES = 4 * 2**30
_CLOCK_SLACK_SECONDS = 2


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given another or told to keep none."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("jaxrlhf") / "compiled"
        with contextlib.suppress(OSError):  # There is no cache yet, or another process is writing to it.
            remove_torn_entries(folder)
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # If anything has been compiled, JAX has already noted that there is no cache.


def remove_torn_entries(folder: Path) -> None:
    """JAX writes an entry in place and never again, so one that a full disk or a kill cut short would stay for ever.

    Each entry is checked once, by the first process that starts after it was written.
    """
    stamp = folder / ".checked"
    with filelock.FileLock(folder / ".lockfile", timeout=1):  # JAX holds this one while it writes.
        checked = stamp.stat().st_mtime - _CLOCK_SLACK_SECONDS if stamp.exists() else 0
        for entry in folder.glob("*-cache"):
            if entry.stat().st_mtime >= checked and not _is_whole(entry):
                entry.unlink()
        stamp.touch()


def _is_whole(entry: Path) -> bool:
    try:
        with zstd.open(entry) as file:
            return sum(map(len, iter(lambda: file.read(2**20), b""))) > 0
    except EOFError, zstd.ZstdError:
        return False

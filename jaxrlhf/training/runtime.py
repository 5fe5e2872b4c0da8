"""Settings of the process that a run depends on for its speed."""

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_CACHE_BYTES = 4 * 2**30


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given another or told to keep none."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
        compilation_cache.set_cache_dir(str(platformdirs.user_cache_path("jaxrlhf") / "compiled"))
        compilation_cache.reset_cache()  # If anything has been compiled, JAX has already noted that there is no cache.

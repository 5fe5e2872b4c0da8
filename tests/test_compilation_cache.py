"""The compilation cache in the user's cache folder."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.newest

PROGRAM = """
import jax, jaxrlhf
jaxrlhf.make_mesh()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for function in (jax.numpy.sin, jax.numpy.cos, jax.numpy.tan):
    jax.jit(function)(1.0)
"""


def test_entries_that_were_cut_short_are_replaced_without_a_warning(tmp_path):
    def run():
        environment = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
        environment["XDG_CACHE_HOME"] = str(tmp_path)
        return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, check=True).stderr

    run()
    torn, empty, whole = sorted(tmp_path.rglob("*-cache"))
    half, written = torn.read_bytes()[: torn.stat().st_size // 2], whole.stat().st_mtime_ns
    torn.write_bytes(half)
    empty.write_bytes(b"")
    assert b"Warning" not in run()
    assert torn.stat().st_size > len(half) and empty.stat().st_size and whole.stat().st_mtime_ns == written

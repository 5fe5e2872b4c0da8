import gc
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("JAXRLHF_TEST_PLATFORM", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers and their subprocesses share a GPU.
# Tiny models spend their time compiling.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if os.environ["JAX_PLATFORMS"] == "cpu"
    else "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest
from huggingface_hub.constants import HF_HOME

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000)  # Frequent collections, among the many objects of tracing, take a tenth of the time.


@pytest.fixture(scope="session", autouse=True)
def _shared_compilation_cache(tmp_path_factory):
    """For this test session alone. Its workers and subprocesses then compile each program once between them."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = str(base / "cache"), HF_HOME
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2"}
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("policy"), tiny.hf_config("gpt2"))


@pytest.fixture
def settings(tmp_path, model_folder):
    """A complete small run, with its files in `tmp_path`."""
    from tests import tiny

    return tiny.run_settings(tmp_path, model_folder)

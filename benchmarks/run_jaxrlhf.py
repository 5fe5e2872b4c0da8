"""One job through `jaxrlhf.train`, with default settings but for the work itself."""

import tempfile

import jax

import jaxrlhf
from benchmarks.stopwatch import Stopwatch

watch = Stopwatch()
job = watch.job


def say(line):
    if line.startswith("step "):
        watch.step_ended((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


assert jax.default_backend() == job["device"], f"JAX runs on {jax.default_backend()}"
with tempfile.TemporaryDirectory() as output_dir:
    settings = {
        "model": f"{job['inputs']}/policy",
        "output_dir": output_dir,
        "steps": job["steps"],
        "data": {"path": f"{job['inputs']}/prompts.jsonl"},
        "rewards": [{"model": f"{job['inputs']}/reward"}],
        # The peer never ends a response early either.
        "sampling": {"max_new_tokens": job["new_tokens"], "min_new_tokens": job["new_tokens"]},
        "batch": {"prompts": job["prompts"]},
        "critic": {"kind": job["critic"]},
        "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
    }
    jaxrlhf.train(settings, say=say)
watch.finish()

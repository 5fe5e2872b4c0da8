"""One job through `jaxrlhf.train`, with default settings but for the work itself."""

import json
import statistics
import tempfile
from pathlib import Path

import jax

import jaxrlhf
from benchmarks.stopwatch import LEARNING_RATE, Stopwatch

watch = Stopwatch()
job = watch.job


def say(line):
    if line.startswith("step "):
        watch.step_ended((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


# Unless the workload asks for uneven lengths, no response ends early, so this is never less work than the peer's.
min_new_tokens = 0 if job["mean_new_tokens"] else job["new_tokens"]
with tempfile.TemporaryDirectory() as output_dir:
    settings = {
        "model": f"{job['inputs']}/policy",
        "output_dir": output_dir,
        "steps": job["steps"],
        "data": {"path": f"{job['inputs']}/prompts.jsonl"},
        "rewards": [
            {"model": f"{job['inputs']}/reward"} if job["reward_model"] else {"function": watch.counting_reward}
        ],
        "sampling": {"max_new_tokens": job["new_tokens"], "min_new_tokens": min_new_tokens},
        "optimizer": {"learning_rate": LEARNING_RATE},
        "batch": {"prompts": len(job["prompt_lengths"]), "samples_per_prompt": job["samples_per_prompt"]},
        "algorithm": {"name": job["algorithm"]},
        "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
    }
    jaxrlhf.train(jaxrlhf.load_config(settings, job["overrides"]), say=say)
    rows = [json.loads(line) for line in Path(output_dir, "metrics.jsonl").read_text().splitlines()[2:]]
assert jax.default_backend() == job["device"], f"JAX runs on {jax.default_backend()}"
watch.finish(
    **{name: statistics.median(row[name] for row in rows) for name in rows[0] if name.startswith(("time/", "speed/"))}
)

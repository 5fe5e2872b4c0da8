"""One job through TRL's GRPO trainer. It runs in the peer's own environment."""

import tempfile

import datasets
import trl

from benchmarks.trl_common import SETTINGS, Timer, job, watch

with tempfile.TemporaryDirectory() as output_dir:
    settings = trl.GRPOConfig(
        output_dir=output_dir,
        max_steps=job["steps"],
        num_generations=job["samples_per_prompt"],
        max_completion_length=job["new_tokens"],
        beta=0.04,  # Its default of 0 would leave the reference out.
        model_init_kwargs={"dtype": "float32"},
        **SETTINGS | job["peer_settings"],
    )
    rows = datasets.Dataset.from_json(f"{job['inputs']}/prompts.jsonl", cache_dir=output_dir)
    trl.GRPOTrainer(f"{job['inputs']}/policy", watch.counting_reward, settings, rows, callbacks=[Timer()]).train()
watch.finish()

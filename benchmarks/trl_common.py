"""What TRL's two runners share."""

import torch
import transformers

from benchmarks.stopwatch import LEARNING_RATE, Stopwatch

watch = Stopwatch()
job = watch.job
on_gpu = job["device"] == "gpu"
assert torch.cuda.is_available() or not on_gpu, "this PyTorch sees no GPU"

SETTINGS = {
    "per_device_train_batch_size": len(job["prompt_lengths"]) * job["samples_per_prompt"],
    "learning_rate": LEARNING_RATE,
    "temperature": 1.0,
    "use_cpu": not on_gpu,
    "bf16": on_gpu,
    "gradient_checkpointing": False,  # On by default, and slower.
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Timer(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        if on_gpu:
            torch.cuda.synchronize()
        watch.step_ended(torch.cuda.max_memory_allocated() if on_gpu else None)

"""Trains PPO, GRPO and RLOO on the sentiment task with three seeds each, and plots reward against KL.

Finished runs are not repeated, so a second call only draws.
"""

import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxrlhf

ROOT = Path(__file__).parents[1]
GROUPS = ["batch.prompts=4", "batch.samples_per_prompt=4"]  # Sixteen responses a step, as PPO has.
ALGORITHMS = {"ppo": [], "grpo": GROUPS, "rloo": GROUPS}
WINDOW = 8


def curve(name, seed):
    folder = Path(f"runs/reward_against_kl/{name}-{seed}")
    if not (folder / "finished").exists():
        overrides = [f"algorithm.name={name}", f"seed={seed}", "steps=30", f"output_dir={folder}", *ALGORITHMS[name]]
        jaxrlhf.train(jaxrlhf.load_config(ROOT / "configs/sentiment.yaml", overrides), say=lambda _: None)
        for large in ("checkpoints", "model"):
            shutil.rmtree(folder / large)
        (folder / "finished").touch()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    columns = [[row[key] for row in rows] for key in ("kl/sequence", "reward/sentiment/probability")]
    return [np.convolve(column, np.ones(WINDOW) / WINDOW, "valid") for column in columns]


def main():
    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    for index, name in enumerate(ALGORITHMS):
        for seed in range(3):
            kl, positive = curve(name, seed)
            axes.plot(kl, positive, f"C{index}", marker="o", markevery=[-1], label=None if seed else name.upper())
            print(f"{name} seed {seed}: P(positive) {positive[-1]:.2f} at KL {kl[-1]:.1f}", flush=True)
    axes.set(
        xlabel="KL from distilgpt2, in nats per response", ylabel="P(positive)", title=f"Means over {WINDOW} steps"
    )
    axes.legend()
    figure.savefig(ROOT / "docs/reward_against_kl.png", dpi=130)


if __name__ == "__main__":
    main()

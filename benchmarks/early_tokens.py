"""Does a score reach the first tokens of a long response?

    python -m benchmarks.early_tokens 128 ppo grpo ppo,algorithm.lam=0.95

A one-layer random model writes responses of a fixed length, and scores 1 if its first two ids are both even, which
happens by chance a quarter of the time. Each run is an algorithm with any settings that differ from its defaults. All
have 32 responses a step and a learning rate that suits so small a model.
"""

import argparse

import jax
import numpy as np
from ruamel.yaml import YAML

import jaxrlhf

LEARNING_RATE = 3e-3
VOCABULARY = 16
LAST_STEPS = 20


def first_two_are_even(rollout):
    return (rollout.responses.tokens[:, :2] % 2 == 0).all(-1)


def make_config(run, tokens):
    name, *overrides = run.split(",")
    settings = {
        "algorithm": {"name": name},
        "sampling": {"max_new_tokens": tokens},
        "batch": {"prompts": 32 if name == "ppo" else 4},
        "optimizer": {"learning_rate": LEARNING_RATE},
    }
    return with_overrides(settings, overrides)


def with_overrides(settings, overrides):
    for override in overrides:
        dotted, value = override.split("=")
        group, key = dotted.split(".")
        settings.setdefault(group, {})[key] = YAML(typ="safe").load(value)
    return jaxrlhf.PPOConfig(**settings)


def train(config, seeds, steps):
    """For each seed, the means of the metrics over the last steps."""
    context = config.sampling.max_new_tokens + 2
    architecture = jaxrlhf.Architecture(VOCABULARY, 32, 64, layers=1, heads=1, kv_heads=1, head_size=8, context=context)
    step = jaxrlhf.make_ppo_step(architecture, config, first_two_are_even)
    prompts = jaxrlhf.Sequences.from_lists([[1, 3 + row % 4] for row in range(config.batch.prompts)])
    for seed in seeds:
        params = jaxrlhf.random_params(architecture, jax.random.key(seed))
        state = jaxrlhf.init_state(params, architecture, config, seed=seed, mesh=jaxrlhf.make_mesh(1, 1, 1))
        history = []
        for _ in range(steps):
            state, metrics = step(state, prompts)
            history.append(jax.device_get(metrics))
        yield {name: np.mean([row[name] for row in history[-LAST_STEPS:]]) for name in history[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=int)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    for run in options.runs:
        results = list(train(make_config(run, options.tokens), range(options.seeds), options.steps))
        for name in ("reward/score", "kl/sequence", "value/explained_variance"):
            if name in results[0]:
                print(f"{run:40} {name:26}", *(f"{result[name]:6.2f}" for result in results), flush=True)


if __name__ == "__main__":
    main()

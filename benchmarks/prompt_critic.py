"""How much of what the prompt decides does the critic learn, on a real model with default settings?

    python -m benchmarks.prompt_critic kind critic.fit=gradient

The score is +1 or -1 by the prompt, plus Gaussian noise of variance 1, so the prompt decides half of its variance. The
result is the variance that the critic explains in the last ten of 40 steps, as a share of what knowing each prompt's
part would explain on the same responses.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import jaxrlhf
from benchmarks.early_tokens import with_overrides

CONFIGS = Path(__file__).parents[1] / "configs"
STEPS = 40
LAST_STEPS = 10
FILM_WORDS = ("movie", "film", "plot", "acting", "ending", "script")


def make_task(name):
    """Prompts, and whether each scores high."""
    reviews = [json.loads(line)["prompt"] for line in (CONFIGS / "sentiment_prompts.jsonl").read_text().splitlines()]
    questions = (CONFIGS / "questions.txt").read_text().splitlines()[: len(reviews)]
    if name == "kind":
        return reviews + questions, [True] * len(reviews) + [False] * len(questions)
    if name == "topic":
        return reviews, [any(word in text for word in FILM_WORDS) for text in reviews]
    return reviews, np.random.default_rng(0).permutation(len(reviews)) % 2 == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["kind", "topic", "arbitrary"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()

    texts, high = make_task(options.task)
    config = with_overrides({}, options.overrides)
    model, params = jaxrlhf.load_pretrained(options.model)
    state = jaxrlhf.init_state(params, model.architecture, config)
    width = model.encode(texts).tokens.shape[1]
    generator, variances = np.random.default_rng(0), []
    for _ in range(STEPS):
        rows = generator.choice(len(texts), config.batch.prompts, replace=False)
        rollout = jaxrlhf.rollout(state, model.encode([texts[row] for row in rows], width), model.architecture, config)
        of_prompts = np.where(high, 1.0, -1.0)[rows]
        scores = of_prompts + generator.standard_normal(len(rows))
        values, mask = np.asarray(rollout.values), np.asarray(rollout.mask)
        guesses = (np.zeros(mask.shape), values, np.broadcast_to(of_prompts[:, None], mask.shape))
        variances.append([(scores[:, None] - guess)[mask].var() for guess in guesses])
        state, _ = jaxrlhf.update(state, rollout, scores, model.architecture, config)
    total, after_critic, after_prompt = np.sum(variances[-LAST_STEPS:], 0)
    explained, possible = 1 - after_critic / total, 1 - after_prompt / total
    print(f"{options.task}: explains {explained:.2f} of a possible {possible:.2f}: {explained / possible:.0%}")


if __name__ == "__main__":
    main()

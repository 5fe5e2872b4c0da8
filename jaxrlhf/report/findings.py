"""The ways in which a run goes wrong without an error, in plain words."""

from collections.abc import Iterator

import numpy as np

from jaxrlhf.report.runs import Run

_COLLAPSE = 0.3
"""Of the value at the start."""
_USELESS_CRITIC = 0.02
_CRITIC_STEPS = 30
"""What a critic is given to learn in."""


def findings(run: Run) -> Iterator[tuple[str, str]]:
    """A title and an explanation for each. A metric that the run lacks is NaN, and passes no comparison."""
    early, late = (run.mean("policy/entropy", at) for at in (0, 1))
    if late < _COLLAPSE * early:
        yield (
            "Entropy collapsed",
            f"It fell from {early:.2f} to {late:.2f} nats a token, so the model says much the same each time and has "
            "stopped exploring. Raise kl.coef or algorithm.entropy_coef, or lower the learning rate.",
        )
    early, late = (run.mean("response/length", at) for at in (0, 1))
    if late < _COLLAPSE * early:
        yield (
            "Length collapsed",
            f"Responses shrank from {early:.1f} to {late:.1f} tokens. Unless the reward asks for that, check what it "
            "gives an almost empty response; short ones also pay less KL penalty.",
        )
    if cause := _runaway_kl(run):
        yield (
            "KL is running away",
            f"{cause} Far from where it started, a model tends to exploit its reward: read the late samples, and "
            "raise kl.coef or lower the learning rate.",
        )
    if (equal := run.mean("reward/equal_groups", 1)) > 0.5:
        yield (
            "Rewards are equal within groups",
            f"For {equal:.0%} of prompts every sample got the same score, so comparing them teaches nothing. The "
            "prompts are too easy or too hard, or the reward is too coarse.",
        )
    fixed_length = run.settings.get("sampling.min_new_tokens", 0) == run.settings.get("sampling.max_new_tokens")
    if (finished := run.mean("response/finished", 1)) < 0.5 and not fixed_length:
        yield (
            "Most responses are unfinished",
            f"{1 - finished:.0%} were cut off at sampling.max_new_tokens. That is harmless when continuing open-ended "
            "text. If responses should end, raise the limit, check stop_ids, or set unfinished.penalty.",
        )
    if _critic_explains_nothing(run):
        yield (
            "The critic explains nothing",
            f"Its values predict less than {_USELESS_CRITIC:.0%} of the variance of the returns. With algorithm.lam at "
            "1 that makes the updates noisier but not wrong; below 1, early tokens get no credit for the score. If "
            "some prompts are easier than others, GRPO or RLOO compares each prompt's own samples instead.",
        )
    for name in run.metrics:
        if name.startswith("reward/") and name.endswith("/truncated") and np.nansum(run.metrics[name]):
            yield (
                f"The input of {name.split('/')[1]} was cut",
                f"{np.nanmean(run.metrics[name]):.1%} of the texts were longer than that reward model's context, and "
                "it scored only a part of them. Lower sampling.max_new_tokens, or shorten the prompts.",
            )
    if skipped := int(np.nansum(run.metrics.get("optimizer/skipped", 0))):
        yield (
            "Updates were skipped",
            f"{skipped} had gradients that were not finite. Look for huge rewards or too high a learning rate.",
        )


def _critic_explains_nothing(run: Run) -> bool:
    """Over the latter half of the run, or its last steps if those are fewer. One step's figure is very noisy."""
    explained = run.metrics.get("value/explained_variance", np.empty(0))
    explained = explained[~np.isnan(explained)]
    if len(explained) < _CRITIC_STEPS:
        return False
    return bool(np.median(explained[-min(len(explained) // 2, _CRITIC_STEPS) :]) < _USELESS_CRITIC)


def _runaway_kl(run: Run) -> str | None:
    middle, late = (run.mean("kl/sequence", at) for at in (0.5, 1))
    if late > 2 * (target := run.settings.get("kl.target") or np.inf):
        return f"It is {late:.1f}, against a target of {target:g}."
    if late > max(10, length := run.mean("response/length", 1)):
        return f"It is {late:.1f} in responses of {length:.1f} tokens: more than one nat for each."
    if late > max(10, 1.5 * middle) and run.mean("reward/score", 1) <= run.mean("reward/score", 0.5):
        return f"It rose from {middle:.1f} to {late:.1f} in the second half of the run, and the score did not rise."
    return None

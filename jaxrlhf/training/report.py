"""What a step leaves in the logs and on the terminal."""

import statistics
from typing import Any

import numpy as np

from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.scorer import Scores

_SHOWN = 4


def reward_metrics(batch: Completions, scores: Scores) -> dict[str, float | None]:
    given = {f"reward/{name}": [x for x in part if x is not None] for name, part in scores.parts.items()}
    return {name: statistics.fmean(values) if values else None for name, values in (batch.metrics | given).items()}


def spread(count: int, total: int) -> list[int]:
    """Rows from across the batch, so that they are not all samples of one prompt."""
    return np.linspace(0, total, min(count, total), endpoint=False, dtype=int).tolist()


def sample_records(step: int, batch: Completions, scores: Scores, count: int) -> list[dict[str, Any]]:
    return [
        {
            **{name: values[row] for name, values in batch.extras.items() if row < len(values)},
            "step": step,
            "prompt": batch.prompts[row],
            "completion": batch.texts[row],
            "finished": batch.finished[row],
            "score": float(scores.total[row]) if scores.scored[row] else None,
            "rewards": {name: part[row] for name, part in scores.parts.items()},
        }
        for row in spread(count, len(batch.ids))
    ]


def progress_line(metrics: dict[str, Any], steps: int) -> str:
    parts = [f"step {metrics['step']:>{len(str(steps))}}/{steps}", f"score {metrics['reward/score']:7.3f}"]
    parts += [f"P(label) {value:.3f}" for name, value in metrics.items() if name.endswith("/probability")]
    parts += [f"KL {metrics['kl/sequence']:6.3f}", f"length {metrics['response/length']:5.1f}"]
    parts += [f"{metrics['time/step']:.2f} s"]
    if metrics["optimizer/skipped"]:
        parts.append(f"skipped {metrics['optimizer/skipped']:.0f} update(s) that were not finite")
    return "  ".join(parts)


def sample_lines(title: str, batch: Completions) -> str:
    """Text goes through `repr`, so that a model's control characters cannot drive the terminal."""
    lines = [title]
    for row in spread(_SHOWN, len(batch.ids)):
        prompt = batch.prompts[row]
        last = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        lines.append(f"  {last[-80:]!r} -> {batch.texts[row][:200]!r}")
    return "\n".join(lines)

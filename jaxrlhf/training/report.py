"""What a PPO step leaves in the samples and on the terminal."""

from typing import Any

import numpy as np

from jaxrlhf import hosts
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.scorer import Scores

_SHOWN = 4


def spread(count: int, total: int) -> list[int]:
    """Rows from across the batch, so that they are not all samples of one prompt."""
    return np.linspace(0, total, min(count, total), endpoint=False, dtype=int).tolist()


def sample_records(batch: Completions, scores: Scores, count: int) -> list[dict[str, Any]]:
    """From all hosts."""
    chosen, totals = set(spread(count, len(scores.scored))), scores.total
    records = [
        {
            **{name: values[own] for name, values in batch.extras.items() if own < len(values)},
            "prompt": batch.prompts[own],
            "completion": batch.texts[own],
            "finished": batch.finished[own],
            "score": float(totals[row]) if scores.scored[row] else None,
            "rewards": {name: part[row] for name, part in scores.parts.items()},
        }
        for own, row in enumerate(batch.rows)
        if row in chosen
    ]
    return hosts.concatenate(records)


def progress_line(metrics: dict[str, Any]) -> str:
    parts = [f"score {metrics['reward/score']:7.3f}"]
    parts += [f"P(label) {value:.3f}" for name, value in metrics.items() if name.endswith("/probability")]
    return "  ".join([*parts, f"KL {metrics['kl/sequence']:6.3f}", f"length {metrics['response/length']:5.1f}"])


def sample_lines(title: str, batch: Completions) -> str:
    """Text goes through `repr`, so that a model's control characters cannot drive the terminal."""
    lines = [title]
    for row in spread(_SHOWN, len(batch.ids)):
        prompt = batch.prompts[row]
        last = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        lines.append(f"  {last[-80:]!r} -> {batch.texts[row][:200]!r}")
    return "\n".join(lines)

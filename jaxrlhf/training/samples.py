"""What a PPO step leaves in the samples and on the terminal."""

from typing import Any

import numpy as np

from jaxrlhf import hosts
from jaxrlhf.io.text import Codec
from jaxrlhf.rewards.completions import Completions
from jaxrlhf.rewards.scorer import Scores

_SHOWN = 4


def spread(count: int, total: int) -> list[int]:
    """Rows from across the batch, so that they are not all samples of one prompt."""
    return np.linspace(0, total, min(count, total), endpoint=False, dtype=int).tolist()


def sample_records(
    batch: Completions, scores: Scores, count: int, codec: Codec, per_token: dict[str, np.ndarray]
) -> list[dict[str, Any]]:
    """From all hosts. `per_token` names [batch, response] arrays to record, with the tokens' texts."""
    chosen, totals, records = set(spread(count, len(scores.scored))), scores.total, []
    for own, row in enumerate(batch.rows):
        if row not in chosen:
            continue
        record = {name: values[own] for name, values in batch.extras.items() if own < len(values)} | {
            "prompt": batch.prompts[own],
            "completion": batch.texts[own],
            "finished": batch.finished[own],
            "score": float(totals[row]) if scores.scored[row] else None,
            "rewards": {name: part[row] for name, part in scores.parts.items()},
        }
        if per_token:
            ids = batch.ids[own]
            numbers = {name: np.round(x[row, : len(ids)].astype(float), 4).tolist() for name, x in per_token.items()}
            record["per_token"] = {"text": codec.pieces(ids), **numbers}
        records.append(record)
    return hosts.concatenate(records)


def has_tokens(step: int) -> bool:
    """Whether a step's samples are recorded token by token. For all, a long run's file would be five times the size."""
    return step <= 10 or step % 10 == 0


def sample_lines(title: str, batch: Completions) -> str:
    """Text goes through `repr`, so that a model's control characters cannot drive the terminal."""
    lines = [title]
    for row in spread(_SHOWN, len(batch.ids)):
        prompt = batch.prompts[row]
        last = prompt if isinstance(prompt, str) else prompt[-1].get("content", "")
        lines.append(f"  {last[-80:]!r} -> {batch.texts[row][:200]!r}")
    return "\n".join(lines)

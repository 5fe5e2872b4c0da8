"""How users' own functions count in a run's identity: by name and by their arguments, and not by their code."""

import collections
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrlhf.fingerprints import NAME, describe_callable
from jaxrlhf.redaction import redact
from jaxrlhf.rewards.config import PATIENCE, RewardConfig
from jaxrlhf.rewards.scorer import Scorer

_LONGEST_VALUE = 200


def rewards_identity(configs: Sequence[RewardConfig], dumps: list[dict[str, Any]], scorer: Scorer) -> dict[str, Any]:
    """Files and models may move, so their places do not count, and a secret may be replaced."""
    free = dict.fromkeys(("model", "revision", "function", "jax_function", *PATIENCE))
    rewards: dict[str, Any] = {"names": list(scorer.rewards)}
    for index, (name, config, dump) in enumerate(zip(scorer.rewards, configs, dumps, strict=True)):
        rewards[str(index)] = {"kind": config.kind} | dump | free
        rewards[str(index)] |= {
            "arguments": redact(dump["arguments"], keep_references=False),
            "function_name": None if config.model else config.own_name,
            "function_arguments": _arguments(scorer.built_with.get(name, {})),
        }
    models = {part.name: part.model.fingerprint() for part in scorer.classifiers}
    return {"rewards": rewards, "reward model": dict.fromkeys(scorer.rewards) | models}


def custom_identity(loss_fn: Any, advantage_fn: Any, optimizer: Any) -> dict[str, Any]:
    identity = {}
    for name, function in {"loss_fn": loss_fn, "advantage_fn": advantage_fn}.items():
        described = redact(describe_callable(function), keep_references=False)
        identity[name] = {"name": _name(described), "arguments": _arguments(described)}
    # An optimiser is a nest of Optax's closures. With a key for each number, one that a later Optax adds is no change.
    numbers = collections.defaultdict(list)
    for key, value in _hyperparameters(describe_callable(optimizer)):
        numbers[key].append(value)
    parts = sorted({key.partition(".")[0] for key in numbers})
    return identity | {"custom optimizer": {"parts": None if optimizer is None else parts} | numbers}


def _name(described: Any) -> str:
    return _name(described[NAME]) if isinstance(described, dict) else str(described).rpartition(".")[2]


def _arguments(described: Any) -> dict[str, Any]:
    """Long values are stored as hashes."""
    if not isinstance(described, dict):
        return {}
    arguments = _arguments(described.get(NAME))  # Those of a partial's own function.
    for name, value in described.items():
        if name != NAME:
            text = json.dumps(value, sort_keys=True)
            short = len(text) <= _LONGEST_VALUE
            arguments[name] = value if short else f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
    return arguments


def _hyperparameters(described: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Such as ("scale_by_adam.b1", "0.9")."""
    if isinstance(described, list):
        for item in described:
            yield from _hyperparameters(item, key)
    elif isinstance(described, dict):
        owner = str(described.get(NAME, key)).partition(".")[0]
        for name, value in described.items():
            yield from _hyperparameters(None if name == NAME else value, f"{owner}.{name}")
    elif key:
        yield key, described

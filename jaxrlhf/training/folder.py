"""A run's `output_dir`: whose it is, and what it holds."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from flax import traverse_util

from jaxrlhf.errors import InputError
from jaxrlhf.io.checkpoints import Checkpoints
from jaxrlhf.io.logs import StepLog
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.training.config import RunConfig

FORMAT_VERSION = 1

_OUTPUTS = ("config.yaml", "metrics.jsonl", "samples.jsonl", "checkpoints", "model")
_FREE_SETTINGS = {"output_dir", "steps", "max_skipped_updates", "mesh", "checkpoint", "logging", "compute"}


class RunFolder:
    def __init__(self, checkpoints: Checkpoints, metrics: StepLog, samples: StepLog) -> None:
        self.checkpoints, self.metrics, self.samples = checkpoints, metrics, samples

    def save(self, step: int, state: PPOState) -> None:
        """The reference is left out: it is the model that the run started from, whose identity is on record."""
        self.metrics.sync()
        self.samples.sync()
        self.checkpoints.save(step, state.replace(reference=None))

    def resume(self, fresh: PPOState) -> PPOState:
        if not self.checkpoints.latest:
            return fresh
        return self.checkpoints.restore(fresh.replace(reference=None)).replace(reference=fresh.reference)


def identity(config: RunConfig, inputs: Mapping[str, str]) -> dict[str, Any]:
    """What must stay the same for a resume. Files count by their content, in `inputs`, so they may move."""
    settings = config.model_dump(mode="json", exclude={*_FREE_SETTINGS, "model", "data"})
    settings["rewards"] = {
        str(index): reward | {"model": None, "function": None, "jax_function": None, "source": parsed.own_name}
        for index, (reward, parsed) in enumerate(zip(settings["rewards"], config.rewards, strict=True))
    }
    return traverse_util.flatten_dict(settings, sep=".") | dict(inputs)


@contextlib.contextmanager
def open_run_folder(config: RunConfig, run: dict[str, Any]) -> Iterator[RunFolder]:
    """Claims the folder for the run whose `identity` is `run`, and rewinds its logs to its newest checkpoint."""
    path = config.output_dir
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / ".lock", blocking=False))
        except filelock.Timeout as error:
            raise InputError(f"another run is using {path}") from error
        except OSError as error:
            raise InputError(f"cannot write to output_dir {path}: {error.strerror}") from error
        _check_owner(path, run)
        _replace(path / "run.json", json.dumps({"format": FORMAT_VERSION, "run": run}, indent=2))
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(path / "checkpoints", config.checkpoint.keep)))
        if checkpoints.latest > config.steps:
            raise InputError(f"{path} is already at step {checkpoints.latest}, past steps ({config.steps})")
        _replace(path / "config.yaml", config.to_yaml())
        logs = [StepLog(path / name, checkpoints.latest) for name in ("metrics.jsonl", "samples.jsonl")]
        yield RunFolder(checkpoints, *(stack.enter_context(contextlib.closing(log)) for log in logs))


def _check_owner(path: Path, run: dict[str, Any]) -> None:
    if not (path / "run.json").exists():
        if found := next((name for name in _OUTPUTS if (path / name).exists()), None):
            raise InputError(f"{path} holds a {found} that is not this run's; choose another output_dir")
        return
    try:
        record = json.loads((path / "run.json").read_bytes())
        version, earlier = record["format"], record["run"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} holds a run.json that is not a run's record; choose another output_dir") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer jaxrlhf (format {version}); upgrade to resume it")
    logged = (path / "metrics.jsonl").exists() and (path / "metrics.jsonl").stat().st_size
    if not (logged or any(path.glob("checkpoints/*")) or (path / "model").exists()):
        return  # The earlier attempt never finished a step, so there is nothing to protect.
    for key in earlier | run:
        if earlier.get(key) != run.get(key):
            raise InputError(
                f"{path} holds a different run: {key} was {earlier.get(key)!r} and is now {run.get(key)!r}; "
                "change it back to resume, or choose another output_dir"
            )


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)

"""`jaxrlhf eval`: two models side by side on a run's held-out prompts."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.ppo.state import frozen_state
from jaxrlhf.rewards.completions import TrainerState
from jaxrlhf.runtime import prepare_process
from jaxrlhf.sharding import make_mesh
from jaxrlhf.stopping import listening
from jaxrlhf.training.config import RunConfig
from jaxrlhf.training.evaluation import Answers
from jaxrlhf.training.migration import with_defaults
from jaxrlhf.training.progress import Say
from jaxrlhf.training.reading import ConfigSource, read_config
from jaxrlhf.training.record import Record, read_record, trained_model
from jaxrlhf.training.setup import Setup

_SIDES = ("model", "baseline")
_RESULT_HEAD_BYTES = 2**16


@listening()
def evaluate(
    config: RunConfig | ConfigSource,
    model: str | Path | None = None,
    baseline: str | Path | None = None,
    *,
    say: Say | None = None,
) -> dict[str, Any]:
    """Compares `model`, by default the run's result, with `baseline`, by default the model that it started from.

    Each may be a model, an adapter or a run's folder. Both answer the config's held-out prompts with its
    `eval.sampling`, and its `rewards` score them. `say` is shown the first prompt as the model reads it.
    """
    prepare_process()
    hosts.connect()
    config = read_config(RunConfig, config)
    if not config.eval.data and not config.eval.holdout:
        raise InputError("there are no held-out prompts: set eval.data.path, or eval.holdout as in the run")
    with hosts.together():
        is_run = (Path(config.output_dir) / "run.json").exists()
        record = (read_record(config.output_dir) if is_run else None) or Record()
        config = with_defaults(config, record.defaults).resolved()
        result = config.output_dir if is_run else f"{config.output_dir}/model"
        own = {"revision": None, "tokenizer": None}
        names = [
            {"model": trained_model(model or result), **own},
            {"model": trained_model(baseline), **own} if baseline else {},
        ]
        # Weights are loaded whole, merged or not; a critic and pretraining text have no part here.
        plain = {"lora": None, "pretraining": None, "critic": config.critic.model_copy(update={"model": None})}
        setups = [Setup(config.model_copy(update=plain | name), record) for name in names]
        for setup in setups:
            _check_held_out(config, setup)
        evaluators = [dataclasses.replace(x.evaluator, scorer=setups[0].scorer) for x in setups if x.evaluator]
        if list(evaluators[0].dataset.table.numbers) != list(evaluators[1].dataset.table.numbers):
            raise InputError("the two models' tokenizers drop different prompts as too long; raise the limit")
        if say and hosts.is_first():
            say(setups[0].introduction(held_out=True))
        mesh = make_mesh(**config.mesh.model_dump())
        setups[0].scorer.load(mesh, config.ppo)
        weights = [setup.model.load_params(mesh, config.dtype) for setup in setups]
    comparable = _same_outputs(setups[0].model, setups[1].model)
    answers = [
        evaluator(
            frozen_state(params, weights[1] if comparable else params, config.seed),
            TrainerState(config.steps, config.steps, 0),
        )
        for evaluator, params in zip(evaluators, weights, strict=True)
    ]
    sides = {
        side: {"name": setup.model.source.name, **x.means()}
        for side, setup, x in zip(_SIDES, setups, answers, strict=True)
    }
    if not comparable:
        sides["model"]["kl"] = math.nan
    samples = zip(evaluators[0].dataset.prompts, answers[0].texts, answers[1].texts, strict=True)
    return sides | paired(*answers) | {"samples": [dict(zip(("prompt", *_SIDES), row, strict=True)) for row in samples]}


def _check_held_out(config: RunConfig, setup: Setup) -> None:
    """`eval.holdout` sets rows aside now, but a model has unseen rows only if its own run set the same ones aside."""
    folder = setup.model.source.folder.resolve().parent
    folder = folder.parent if folder.name.startswith("best") else folder
    record = read_record(str(folder)) if config.eval.holdout and (folder / "run.json").exists() else None
    if not record or record.identity.get("kind") != "train":
        return
    held = record.identity.get("eval.holdout") or 0
    if held != config.eval.holdout:
        raise InputError(
            f"the run in {folder} held out {held} rows, so eval.holdout={config.eval.holdout} would not be its "
            "held-out prompts; give prompts that it has not seen as eval.data.path"
        )
    if str(folder) == config.output_dir and record.identity.get("data") != setup.dataset.table.fingerprint():
        raise InputError(
            f"the data has changed since the run in {folder}, so eval.holdout would not be its held-out prompts; give "
            "prompts that it has not seen as eval.data.path"
        )


def check_output(path: Path) -> None:
    """`path` must be free, or hold an earlier result."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--output {path} must be a file in a folder that exists")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            start = file.read(_RESULT_HEAD_BYTES)
        if not start.startswith(b'{"model": {"name": ') or b'"win_rate_interval": ' not in start:
            raise InputError(f"{path} exists and is not the result of an evaluation; choose another --output")


def _same_outputs(first: Pretrained, second: Pretrained) -> bool:
    """Whether one's weights can serve as the other's reference."""
    shapes = [dataclasses.replace(model.architecture, stop_ids=()) for model in (first, second)]
    return shapes[0] == shapes[1] and first.tokenizer.get_vocab() == second.tokenizer.get_vocab()


def paired(model: Answers, baseline: Answers) -> dict[str, Any]:
    """Over the prompts that both have a score for. A tie is half a win. The intervals are Wilson's and Student's."""
    gains = (model.score - baseline.score)[~np.isnan(model.score - baseline.score)]
    count = len(gains)
    if count < 2:
        raise InputError(f"a comparison needs two prompts that both models have a score for, and there are {count}")
    rate, z = float((np.sign(gains).mean() + 1) / 2), scipy.stats.norm.ppf(0.975)
    centre, reach = rate + z**2 / (2 * count), z * math.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2))
    margin = scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(gains)
    return {
        "prompts": count,
        "ties": int((gains == 0).sum()),
        "win_rate": rate,
        "win_rate_interval": [float((centre + sign * reach) / (1 + z**2 / count)) for sign in (-1, 1)],
        "score_gain": float(gains.mean()),
        "score_gain_interval": [float(gains.mean() + sign * margin) for sign in (-1, 1)],
    }


def describe(result: dict[str, Any]) -> str:
    lines = [*(f"{side}: {result[side]['name']}" for side in _SIDES), f"{'':32}{'model':>10}{'baseline':>10}"]
    for name in [name for name in result["model"] if name != "name"]:
        lines.append(f"{name:<32}" + "".join(f"{result[side][name]:10.3f}" for side in _SIDES))
    for name, figure in (("win_rate", "{:.1%}"), ("score_gain", "{:+.3f}")):
        value, low, high = map(figure.format, (result[name], *result[f"{name}_interval"]))
        lines.append(f"{name.replace('_', ' ')}: {value} (95% interval {low} to {high})")
    return "\n".join([*lines, f"over {result['prompts']} prompts, with {result['ties']} tie(s)"])

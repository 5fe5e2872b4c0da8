"""The training loop."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import optax

from jaxrlhf.errors import InputError, TrainingError
from jaxrlhf.io.export import save_pretrained
from jaxrlhf.io.pretrained import Pretrained, open_pretrained
from jaxrlhf.io.prompts import Dataset, load_prompts
from jaxrlhf.ppo.advantages import AdvantageFn, ppo_advantages
from jaxrlhf.ppo.loss import LossFn, ppo_loss
from jaxrlhf.ppo.rollout import rollout
from jaxrlhf.ppo.state import PPOState, init_state
from jaxrlhf.ppo.update import update
from jaxrlhf.rewards.completions import Completions, TrainerState, decode_rollout
from jaxrlhf.rewards.scorer import Scorer
from jaxrlhf.sharding import make_mesh, shard_count
from jaxrlhf.training import report
from jaxrlhf.training.config import MeshConfig, RunConfig, load_config
from jaxrlhf.training.folder import RunFolder, identity, open_run_folder

_donating_update = jax.jit(
    update, static_argnames=("architecture", "config", "loss_fn", "advantage_fn", "optimizer"), donate_argnums=0
)


@dataclasses.dataclass(frozen=True)
class _Run:
    config: RunConfig
    model: Pretrained
    dataset: Dataset
    scorer: Scorer
    learn: Callable[..., tuple[PPOState, dict[str, jax.Array]]]
    say: Callable[[str], None]

    def respond(self, state: PPOState, step: int) -> Completions:
        """The policy's responses to the prompts of `step`, counted from 1."""
        config, prompts = self.config, self.config.batch.prompts
        rows = self.dataset.rows_for_step(config.seed, step - 1, prompts)
        experience = rollout(state, self.dataset.batch(rows), self.model.architecture, config.ppo)
        progress = TrainerState(step - 1, config.steps, (step - 1) * prompts / len(self.dataset.ids))
        return decode_rollout(experience, self.dataset, rows, self.model.tokenizer, progress)

    def inputs(self) -> dict[str, str]:
        reward_models = {
            f"reward model {part.name}": part.model.source.fingerprint() for part in self.scorer.classifiers
        }
        return {"model": self.model.source.fingerprint(), "data": self.dataset.fingerprint(), **reward_models}


def train(
    config: RunConfig | Mapping[str, Any] | str | Path,
    *,
    loss_fn: LossFn = ppo_loss,
    advantage_fn: AdvantageFn = ppo_advantages,
    optimizer: optax.GradientTransformation | None = None,
    say: Callable[[str], None] = functools.partial(print, flush=True),  # noqa: B008
) -> PPOState:
    """Runs, or resumes, what `jaxrlhf train` does, and returns the last state.

    `config` is a YAML file or its settings, where a reward's `function` may be the function itself. Progress goes to
    `say`. Everything is checked before any weights are read or anything is compiled.
    """
    config = (config if isinstance(config, RunConfig) else load_config(config)).resolved()
    mesh = make_mesh(**config.mesh.model_dump())
    config = config.model_copy(update={"mesh": MeshConfig(**mesh.shape)})
    config.batch.check_divides(config.batch.rows, shard_count("batch", mesh))
    model = open_pretrained(config.model)
    if model.architecture.labels:
        raise InputError(f"{config.model} is a classifier, and `model` must be a causal language model")
    dataset = load_prompts(config.data, model, config.sampling.max_new_tokens)
    custom = {"loss_fn": loss_fn, "advantage_fn": advantage_fn, "optimizer": optimizer}
    learn = functools.partial(_donating_update, architecture=model.architecture, config=config.ppo, **custom)
    run = _Run(config, model, dataset, Scorer(config.rewards, dataset, config), learn, say)

    with open_run_folder(config, identity(config, run.inputs())) as folder:
        run.scorer.load(mesh)
        state = init_state(
            model.load_params(mesh), model.architecture, config.ppo, seed=config.seed, optimizer=optimizer
        )
        state = folder.resume(state)
        done = folder.checkpoints.latest
        devices = f"{mesh.size} {jax.default_backend()} device(s)"
        say(f"Resuming after step {done} on {devices}." if done else f"Training on {devices}; the first step compiles.")
        for step in range(done + 1, config.steps + 1):
            state = _step(run, folder, state, step)
        if done < config.steps:
            say(report.sample_lines("After training:", run.respond(state, step=1)))
        save_pretrained(config.output_dir / "model", model, state.policy)
    say(f"The trained model is in {config.output_dir / 'model'}")
    return state


def _step(run: _Run, folder: RunFolder, state: PPOState, step: int) -> PPOState:
    config, started = run.config, time.perf_counter()
    batch = run.respond(state, step)
    sampled = time.perf_counter()
    try:
        scores = run.scorer(batch)
    except InputError:
        folder.save(step - 1, state)
        raise
    scored = time.perf_counter()
    state, on_device = run.learn(state, batch.rollout, scores.total, scored=scores.scored)
    metrics = {"step": step} | {name: x.item() for name, x in jax.device_get(on_device).items()}
    ended = time.perf_counter()
    times = {
        "step": ended - started,
        "rollout": sampled - started,
        "reward": scored - sampled,
        "update": ended - scored,
    }
    metrics |= {name: x for name, x in report.reward_metrics(batch, scores).items() if name not in metrics}
    metrics |= {f"time/{name}": seconds for name, seconds in times.items()}

    folder.metrics.write([metrics])
    folder.samples.write(report.sample_records(step, batch, scores, config.logging.samples))
    if step == 1:
        run.say(report.sample_lines("Before training:", batch))
    run.say(report.progress_line(metrics, config.steps))
    stuck = int(state.skipped_in_a_row) >= config.max_skipped_updates
    if stuck or step % config.checkpoint.every == 0 or step == config.steps:
        folder.save(step, state)
    if stuck:
        raise TrainingError(
            f"{int(state.skipped_in_a_row)} updates in a row had gradients that were not finite, and were skipped; "
            "look for huge rewards or too high a learning rate"
        )
    return state

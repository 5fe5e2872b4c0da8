"""`jaxrlhf train`: the rollout and the update, with rewards on the hosts in between."""

import contextlib
import dataclasses
import functools
import threading
import time
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.fingerprints import StaticFunction
from jaxrlhf.io.adapters import export_bytes, export_result
from jaxrlhf.io.pretrained import fetch_weights
from jaxrlhf.io.prompts import rows_for_step
from jaxrlhf.learning.accumulate import Metrics
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layout import Sequences
from jaxrlhf.ppo.advantages import AdvantageFn, estimate_advantages, make_targets
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.loss import LossFn, ppo_loss
from jaxrlhf.ppo.rollout import Rollout, draw_samples, evaluate_samples, rollout
from jaxrlhf.ppo.state import PPOState, abstract_state, init_state
from jaxrlhf.ppo.update import STATIC_ARGUMENTS, update
from jaxrlhf.rewards.completions import Completions, TrainerState, decode_responses
from jaxrlhf.runtime import release_freed_memory
from jaxrlhf.sharding import make_mesh, partition, shard_count
from jaxrlhf.supervised import Packed
from jaxrlhf.training.config import RunConfig
from jaxrlhf.training.hardware import Hardware
from jaxrlhf.training.identity import custom_identity, rewards_identity
from jaxrlhf.training.job import Outcome
from jaxrlhf.training.loop import run_job
from jaxrlhf.training.progress import Say, print_now
from jaxrlhf.training.reading import ConfigSource, read_config
from jaxrlhf.training.record import Record
from jaxrlhf.training.samples import has_tokens, sample_lines, sample_records
from jaxrlhf.training.setup import Setup
from jaxrlhf.training.speed import ppo_flops

_OF_SCORED_RESPONSES = ("reward/std", "reward/penalized", "kl/sequence", "policy/entropy", "response/", "value/")


@functools.partial(jax.jit, static_argnames=STATIC_ARGUMENTS, donate_argnums=0)
def _update(
    state: PPOState, experience: Rollout, scores: Any, architecture: Architecture, config: PPOConfig, **options: Any
) -> tuple[PPOState, Metrics, jax.Array]:
    """`update`, donating the state, and the advantages that it learnt from."""
    scored, advantage_fn = options["scored"], options["advantage_fn"]
    targets = make_targets(experience, scores, state.kl_coef, config, scored=scored, advantage_fn=advantage_fn)
    state, metrics = update(state, experience, scores, architecture, config, **options)
    return state, metrics, targets.advantages


def train(
    config: RunConfig | ConfigSource,
    *,
    loss_fn: LossFn = ppo_loss,
    advantage_fn: AdvantageFn = estimate_advantages,
    optimizer: optax.GradientTransformation | None = None,
    say: Say = print_now,
) -> PPOState:
    """Runs, or resumes, what `jaxrlhf train` does, and returns the last state.

    `config` is a YAML file or its settings, where a reward's `function` may be the function itself. Progress goes to
    `say`. Everything is checked before any weights are read or anything is compiled.
    """
    settings = read_config(RunConfig, config)
    custom = {"loss_fn": loss_fn, "advantage_fn": advantage_fn, "optimizer": optimizer}
    return run_job(settings, functools.partial(PPOJob, custom), say)


class PPOJob(Setup):
    def __init__(self, custom: dict[str, Any], config: RunConfig, record: Record, say: Say) -> None:
        super().__init__(config, record)
        self.config = self.plan(config, Hardware.here()).config
        self.mesh = make_mesh(**self.config.mesh.model_dump())
        self.say = say
        self._custom_identity = custom_identity(**custom)
        self.custom = custom | {name: StaticFunction(custom[name]) for name in ("loss_fn", "advantage_fn")}
        self._compiling: threading.Thread | None = None
        self._encoded: dict[int, list[list[int]]] = {}
        say(self.introduction())
        fetch_weights([model for model in (self.model, self.critic, *self.reward_models) if model])
        self.evaluator = self.evaluator and dataclasses.replace(self.evaluator, config=self.config)

    def identity(self) -> dict[str, Any]:
        """Files count by their content, so they may move; functions by their name, so they may be mended."""
        settings = self.config.fixed_settings()
        return (
            {"kind": "train"}
            | settings
            | {
                "model": self.model.fingerprint(),
                "data": self.dataset.table.fingerprint(),
                "prompts": self.dataset.reading | {"chat": self.dataset.is_chat, "system": self.config.data.system},
                "critic": settings["critic"] | {"model": self.critic and self.critic.fingerprint()},
                "pretraining": self.pretraining and self.pretraining.fingerprint,
            }
            | rewards_identity(self.config.rewards, settings["rewards"], self.scorer)
            | self._custom_identity
        )

    def evaluation_conditions(self) -> str | None:
        return self.evaluator.conditions() if self.evaluator else None

    def export_bytes(self) -> int:
        return export_bytes(self.model, self.config.lora)

    def abstract_state(self) -> PPOState:
        critic, optimizer = self.critic.architecture if self.critic else None, self.custom["optimizer"]
        return abstract_state(self.model.architecture, self.config.ppo, self.mesh, optimizer=optimizer, critic=critic)

    def start(self) -> PPOState:
        config = self.config
        self._compiling = threading.Thread(target=self._compile_update)
        self._compiling.start()
        with hosts.together():
            self.scorer.load(self.mesh, config.ppo)
            params = self.model.load_params(self.mesh, config.dtype if config.lora else "float32")
            critic = (self.critic.architecture, self.critic.load_params(self.mesh)) if self.critic else None
        return init_state(
            params,
            self.model.architecture,
            config.ppo,
            seed=config.seed,
            optimizer=self.custom["optimizer"],
            critic=critic,
        )

    def _compile_update(self) -> None:
        """The slowest compilation, done beside the loading and the first rollout. The first update finds it cached."""
        config, architecture, state = self.config.ppo, self.model.architecture, self.abstract_state()
        size, rows, shape = config.batch.prompts, config.batch.rows, jax.ShapeDtypeStruct

        def by_rows(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return shape(x.shape, x.dtype, sharding=NamedSharding(self.mesh, partition(x.shape, ["batch"], self.mesh)))

        with contextlib.suppress(Exception):  # The first update raises it again, where it can be reported.
            prompts = Sequences._make([shape((size, self.dataset.width), "int32"), shape((size,), "int32")])
            experience = jax.tree.map(by_rows, rollout.eval_shape(state, prompts, architecture, config))
            options = self.custom | {"scored": np.ones(rows, bool), "pretraining": self._pretraining(1)}
            scores = np.zeros(experience.mask.shape, np.float32)
            _update.lower(state, experience, scores, architecture, config, **options).compile()

    def _pretraining(self, step: int) -> Packed | None:
        return (
            self.pretraining.batches(self.config, step, shard_count("batch", self.mesh)) if self.pretraining else None
        )

    def _rows(self, step: int) -> list[int]:
        return rows_for_step(len(self.dataset.table), self.config.seed, step - 1, self.config.batch.prompts)

    def respond(self, state: PPOState, step: int) -> tuple[Rollout, Completions]:
        """The responses to the prompts of `step`. It returns while the devices work on the rest of the rollout."""
        rows, static = self._rows(step), (self.model.architecture, self.config.ppo)
        prompts = self.dataset.batch(rows, self._encoded.pop(step, None))
        samples = draw_samples(state, prompts, *static)
        responses = hosts.fetch(samples.responses)
        experience = evaluate_samples(state, prompts, samples, *static)
        return experience, decode_responses(prompts, responses, self.dataset, rows, self._progress(step - 1))

    def step(self, state: PPOState, step: int) -> Outcome:
        config, architecture, started = self.config, self.model.architecture, time.perf_counter()
        experience, batch = self.respond(state, step)
        sampled = time.perf_counter()
        if step == 1 and batch.rows:
            examples = [classifier.example(batch) for classifier in self.scorer.classifiers]
            self.say("\n".join([sample_lines("Before training:", batch), *examples]))
        text = self._pretraining(step)
        scores = self.scorer(batch, experience)
        prompts, responses = hosts.fetch((experience.prompts.lengths, experience.responses.lengths))
        scored = time.perf_counter()
        if self._compiling:
            self._compiling.join()
            self._compiling = None
            jax.block_until_ready(experience)
            release_freed_memory()
        options = self.custom | {"scored": scores.scored, "pretraining": text}
        state, on_device, advantages = _update(state, experience, scores.per_token, architecture, config.ppo, **options)
        with contextlib.suppress(InputError):  # While the devices work. The next step raises it, with its state whole.
            self._encoded = {step + 1: self.dataset.encode_share(self._rows(step + 1))}
        metrics = {name: x.item() for name, x in jax.device_get(on_device).items()}
        if not metrics["reward/scored"]:  # These are means over the responses that have a score.
            metrics |= dict.fromkeys(["reward/score", *(x for x in metrics if x.startswith(_OF_SCORED_RESPONSES))])
        times = {"sampling": sampled - started, "scoring": scored - sampled, "update": time.perf_counter() - scored}
        per_token = hosts.fetch({"kl": experience.kl, "advantage": advantages} if has_tokens(step) else {})
        records = sample_records(batch, scores, config.logging.samples, self.model.codec, per_token)
        metrics |= {name: x for name, x in scores.metrics.items() if name not in (*metrics, "step")}
        metrics |= {f"time/{name}": seconds for name, seconds in times.items()}
        shapes: dict[str, Any] = {
            "critic": (self.critic or self.model).architecture,
            "rewards": [x.architecture for x in self.reward_models],
        }
        flops = ppo_flops(architecture, config, int(prompts.sum()), int(responses.sum()), **shapes)
        return Outcome(state, metrics, records, int(responses.sum()), flops)

    def _progress(self, done: int) -> TrainerState:
        return TrainerState(done, self.config.steps, done * self.config.batch.prompts / len(self.dataset.table))

    def evaluate(self, state: PPOState) -> tuple[dict[str, Any], float]:
        assert self.evaluator
        metrics = self.evaluator(state, self._progress(int(state.step))).means()
        return metrics, metrics["score"]

    def describe(self, metrics: dict[str, Any]) -> str:
        if not metrics["reward/scored"]:
            return "no response has a score"
        parts = [f"score {metrics['reward/score']:7.3f}"]
        probabilities = (metrics.get(f"reward/{part.name}/probability") for part in self.scorer.classifiers)
        parts += [f"P(label) {value:.3f}" for value in probabilities if value is not None]
        parts += [f"KL {metrics['kl/sequence']:6.3f}", f"length {metrics['response/length']:5.1f}"]
        if "value/explained_variance" in metrics:
            parts.append(f"critic explains {metrics['value/explained_variance']:4.0%}")
        return "  ".join(parts)

    def finish(self, state: PPOState) -> None:
        self.say(sample_lines("After training:", self.respond(state, step=1)[1]))

    def export(self, state: PPOState, folder: str) -> str:
        return export_result(folder, self.model, state.reference, state.policy, self.config.lora)

"""A job whose state is one array, for testing the host loop without compiling a model.

It has the real settings, rewards and identity of `train`. A step adds its scores of three fixed responses to the array.
"""

import json
import types
from pathlib import Path

import jax
import numpy as np
from flax import struct

import jaxrlhf
from jaxrlhf.rewards.completions import TrainerState
from jaxrlhf.training.job import Outcome
from jaxrlhf.training.loop import run_job
from jaxrlhf.training.ppo_job import PPOJob
from jaxrlhf.training.progress import print_now
from jaxrlhf.training.reading import read_config
from tests import rewarding

PRELUDE = "import jaxrlhf, tests.counting; jaxrlhf.train = tests.counting.train"
"""Makes `jaxrlhf train` run this job."""


class State(struct.PyTreeNode):
    totals: jax.Array
    skipped_in_a_row: jax.Array
    reference: None = None


class CountingJob(PPOJob):
    def start(self):
        return State(*jax.device_put((np.linspace(0, 1, 999, dtype=np.float32), np.int32(0))))

    abstract_state = start

    def scores(self, done):
        batch = rewarding.batch(topic=[0, 1, 2])
        batch = type(batch)(**vars(batch) | {"trainer_state": TrainerState(done, self.config.steps, 0)})
        return batch, self.scorer(batch, types.SimpleNamespace(mask=np.ones((3, 4))))

    def step(self, state, step):
        batch, scores = self.scores(step - 1)
        totals = jax.device_put(np.asarray(state.totals) * 0.5 + step + scores.total.sum())
        state.totals.delete()  # As a real step donates it.
        metrics = {"reward/score": float(scores.total.mean()), "reward/scored": scores.scored.mean()}
        metrics |= {"optimizer/updates": int(scores.scored.any()), "optimizer/skipped": 0} | scores.metrics
        return Outcome(state.replace(totals=totals), metrics, [batch.extras | {"total": float(totals[0])}], 1, 1)

    def evaluate(self, state):
        """Rewards see a `global_step` of -1. The merit is the first held-out topic, less the array's first number."""
        self.scores(-1)
        merit = self.evaluator.dataset.table.column("topic")[0] - float(state.totals[0])
        return {"score": merit}, merit

    def describe(self, metrics):
        return "counted"

    def finish(self, state):
        pass

    def export(self, state, folder):
        Path(folder, "model").mkdir(parents=True, exist_ok=True)
        Path(folder, "model/model.safetensors").write_text(json.dumps(state.totals.tolist()))
        return f"{folder}/model"


def train(settings, say=print_now, **custom):
    custom = {"loss_fn": jaxrlhf.ppo_loss, "advantage_fn": jaxrlhf.estimate_advantages, "optimizer": None} | custom
    return run_job(read_config(jaxrlhf.RunConfig, settings), lambda *given: CountingJob(custom, *given), say)


def run(settings, **changes):
    """Gives what the run said."""
    said = []
    train(settings | changes, said.append)
    return said


def saved_steps(tmp_path):
    return sorted(int(path.name) for path in tmp_path.glob("run/checkpoints/*") if path.name.isdigit())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

"""`jaxrlhf sft` and `jaxrlhf reward`."""

import hashlib
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.adapters import export_bytes, export_result
from jaxrlhf.io.pretrained import Pretrained, as_reward_model, fetch_weights
from jaxrlhf.io.prompts import rows_for_step
from jaxrlhf.io.tables import read_table
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.placement import weight_shardings
from jaxrlhf.sharding import make_mesh, shard_count
from jaxrlhf.supervised import (
    Example,
    Packed,
    SupervisedState,
    new_supervised_state,
    pack_examples,
    supervised_metrics,
    supervised_step,
)
from jaxrlhf.training.config import MeshConfig, RewardModelConfig, SFTConfig
from jaxrlhf.training.examples import ExampleReader, kind_for
from jaxrlhf.training.holdout import split_rows
from jaxrlhf.training.job import Outcome
from jaxrlhf.training.loop import run_job
from jaxrlhf.training.progress import Say, print_now
from jaxrlhf.training.reading import ConfigSource, read_config
from jaxrlhf.training.record import Record
from jaxrlhf.training.speed import head_flops, trunk_flops

_MIN_ROW_TOKENS = 128


def sft(config: SFTConfig | ConfigSource, *, say: Say = print_now) -> SupervisedState:
    """Runs, or resumes, what `jaxrlhf sft` does."""
    settings = read_config(SFTConfig, config)
    return run_job(settings, SupervisedJob, say)


def train_reward_model(config: RewardModelConfig | ConfigSource, *, say: Say = print_now) -> SupervisedState:
    """Runs, or resumes, what `jaxrlhf reward` does."""
    settings = read_config(RewardModelConfig, config)
    return run_job(settings, SupervisedJob, say)


def open_models(config: SFTConfig, record: Record, *, pairs: bool) -> tuple[Pretrained, Pretrained]:
    """The model that a run starts from, and the one that it trains: for `pairs`, that has a score head."""
    base = record.open_model(config.model, **config.model_options())
    if base.architecture.labels and not pairs:
        raise InputError(f"{config.model} is a classifier, and `model` must be a causal language model")
    return base, as_reward_model(base) if pairs else base


class SupervisedJob:
    def __init__(self, config: SFTConfig, record: Record, say: Say) -> None:
        self.mesh = make_mesh(**config.mesh.model_dump())
        self.config = config.resolved().model_copy(update={"mesh": MeshConfig(**self.mesh.shape)})
        self.pairs = isinstance(config, RewardModelConfig)
        self.centering = getattr(config, "centering", 0.0)
        self.base, self.model = open_models(config, record, pairs=self.pairs)

        expected = config.data.expected_columns(kind_for(self.model))
        table = read_table(config.data, expected)
        self.fingerprint = table.fingerprint()
        holdout = config.eval.holdout
        if holdout is None and self.pairs and not config.eval.data:
            holdout = min(len(table) // 20, 1000)
        kept, held = split_rows(len(table), holdout or 0)
        reader = ExampleReader(table.select(kept), config.data, self.model)
        self.examples = reader.read_all()
        self.reading = {
            "columns": reader.layout.cells.description(),
            "chat": reader.is_chat,
            "system": config.data.system,
            "ending": reader.layout.ending,
        }
        say("\n".join([reader.show(reader.first_row, brief=True), *reader.leftovers.lines()]))
        self.held_out: list[Example] = []
        if config.eval.data or held:
            held_out = read_table(config.eval.data, expected) if config.eval.data else table.select(held)
            held_reader = ExampleReader(held_out, config.data, self.model)
            self.held_out = held_reader.read_all()
            for line in held_reader.leftovers.lines(used_elsewhere=reader.leftovers.columns, held_out=True):
                say(line)
        if self.pairs and not reader.is_chat:  # Whoever scores with the export must give it raw text too.
            self.model.tokenizer.chat_template = None
        if config.eval.keep_best and not self.held_out:
            raise InputError("eval.keep_best needs eval.data or eval.holdout")

        longest = max(len(example.tokens) for example in (*self.examples, *self.held_out))
        self.width, shards = _MIN_ROW_TOKENS * -(-longest // _MIN_ROW_TOKENS), shard_count("batch", self.mesh)
        # A step's tokens fill about four passes or more, so that the last one wastes little.
        usual = config.batch.size * statistics.fmean(len(example.tokens) for example in self.examples) / shards
        self.rows_per_pass = shards * max(
            1, min(self.config.microbatch_tokens // self.width, round(usual / 4 / self.width))
        )
        fetch_weights([self.base])

    def identity(self) -> dict[str, Any]:
        data = {"rows": self.fingerprint, "examples": len(self.examples)}
        inputs = {"model": self.base.fingerprint(), "data": data, "prompts": self.reading}
        return {"kind": "reward" if self.pairs else "sft"} | self.config.fixed_settings() | inputs

    def evaluation_conditions(self) -> str | None:
        digest = hashlib.sha256()
        for example in self.held_out:
            digest.update(np.stack(example).tobytes())
        return f"sha256:{digest.hexdigest()}" if self.held_out else None

    def export_bytes(self) -> int:
        return export_bytes(self.model, self.config.lora)

    def _new_state(self, params: Any) -> SupervisedState:
        return new_supervised_state(params, self.model.architecture, self.config.learning, self.config.seed)

    def abstract_state(self) -> SupervisedState:
        return jax.eval_shape(self._new_state, param_shapes(self.base.architecture))

    def start(self) -> SupervisedState:
        with hosts.together():
            params = self.base.load_params(self.mesh, self.config.dtype if self.config.lora else "float32")
        return jax.jit(self._new_state, out_shardings=weight_shardings(self.abstract_state(), self.mesh))(params)

    def _pack(self, examples: Sequence[Example]) -> Packed:
        return pack_examples(examples, self.width, self.rows_per_pass, self.config.batch.size)

    def step(self, state: SupervisedState, step: int) -> Outcome:
        config = self.config
        examples = [
            self.examples[row] for row in rows_for_step(len(self.examples), config.seed, step - 1, config.batch.size)
        ]
        state, metrics = supervised_step(
            state, self._pack(examples), step - 1, self.model.architecture, config.learning, self.centering
        )
        tokens = sum(len(example.tokens) for example in examples)
        shape, targets = self.model.architecture, sum(int((example.targets >= 0).sum()) for example in examples)
        flops = (2 if config.lora else 3) * (
            trunk_flops(shape) * tokens + (not self.pairs) * head_flops(shape) * targets
        )
        return Outcome(
            state,
            {name: x.item() for name, x in jax.device_get(metrics).items()} | {"tokens": tokens},
            [],
            tokens,
            flops,
        )

    def evaluate(self, state: SupervisedState) -> tuple[dict[str, Any], float]:
        size, means, counts = self.config.batch.size, [], []
        for start in range(0, len(self.held_out), size):
            examples = self.held_out[start : start + size]
            means.append(
                supervised_metrics(
                    state, self._pack(examples), self.model.architecture, self.config.learning, self.centering
                )
            )
            counts.append(sum(int((example.targets >= 0).sum()) for example in examples))
        metrics = {
            name.removesuffix("/total"): float(np.average([x[name] for x in means], weights=counts))
            for name in means[0]
        }
        return metrics, metrics["accuracy"] if self.pairs else -metrics["loss"]

    def describe(self, metrics: dict[str, Any]) -> str:
        return f"loss {metrics['loss/total']:7.4f}" + (f"  accuracy {metrics['accuracy']:.3f}" if self.pairs else "")

    def finish(self, state: SupervisedState) -> None:
        pass

    def export(self, state: SupervisedState, folder: str) -> str:
        return export_result(folder, self.model, state.reference, state.trained, self.config.lora)

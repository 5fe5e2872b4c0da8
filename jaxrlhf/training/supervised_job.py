"""`jaxrlhf sft` and `jaxrlhf reward`."""

import hashlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.adapters import export_bytes, export_result
from jaxrlhf.io.examples import TEXT_COLUMNS, ExampleConfig, demonstration_reader, preference_reader
from jaxrlhf.io.pretrained import as_reward_model, fetch_weights
from jaxrlhf.io.prompts import rows_for_step
from jaxrlhf.io.tables import Table, about_row, read_table
from jaxrlhf.io.text import Prompt, check_text_size
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.placement import weight_shardings
from jaxrlhf.rewards.classifier import pooled_at
from jaxrlhf.rewards.inputs import encode_input, input_kind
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


class SupervisedJob:
    def __init__(self, config: SFTConfig, record: Record, say: Say) -> None:
        self.mesh = make_mesh(**config.mesh.model_dump())
        self.config = config.resolved().model_copy(update={"mesh": MeshConfig(**self.mesh.shape)})
        self.base = record.open_model(config.model, **config.model_options())
        self.pairs, self.centering = isinstance(config, RewardModelConfig), getattr(config, "centering", 0.0)
        if self.base.architecture.labels and not self.pairs:
            raise InputError(f"{config.model} is a classifier, and `model` must be a causal language model")
        self.model = as_reward_model(self.base) if self.pairs else self.base

        table = read_table(config.data, "text")
        self.fingerprint, holdout = table.fingerprint(), config.eval.holdout
        if holdout is None and self.pairs and not config.eval.data:
            holdout = min(len(table) // 20, 1000)
        kept, held = split_rows(len(table), holdout or 0)
        self.examples = self._read(table.select(kept), config.data, say)
        self.held_out = self._read(table.select(held), config.data, say) if held else []
        if config.eval.data:
            self.held_out = self._read(read_table(config.eval.data, "text"), config.data, say)
        if config.eval.keep_best and not self.held_out:
            raise InputError("eval.keep_best needs eval.data or eval.holdout")
        self.fingerprint += f", {len(self.examples)} examples"

        longest = max(len(example.tokens) for example in (*self.examples, *self.held_out))
        self.width, shards = _MIN_ROW_TOKENS * -(-longest // _MIN_ROW_TOKENS), shard_count("batch", self.mesh)
        # A step's tokens fill about four passes or more, so that the last one wastes little.
        usual = config.batch.size * statistics.fmean(len(example.tokens) for example in self.examples) / shards
        self.rows_per_pass = shards * max(
            1, min(self.config.microbatch_tokens // self.width, round(usual / 4 / self.width))
        )
        fetch_weights([self.base])

    def _read(self, table: Table, settings: ExampleConfig, say: Say) -> list[Example]:
        """Each host tokenises its share of the rows."""
        context, read = self.model.architecture.context, self._reader(table)
        limit, own = min(settings.max_tokens or context, context), []
        columns = [table.column(name) for name in TEXT_COLUMNS if table.find(name)]
        for row in hosts.own_share(len(table)):
            with about_row(table, row):
                texts = [column[row] for column in columns]
                check_text_size(texts)
                far_longer = any(self.model.codec.is_far_longer(text, limit) for text in texts)
                examples = [] if far_longer else read(row)
                size = math.inf if far_longer else self._checked_size(examples)
                if size > limit and settings.too_long == "error":
                    count = f"over {2 * limit}" if far_longer else size
                    advice = "data.too_long=drop leaves such out"
                    raise InputError(f"a text has {count} tokens, more than {limit}; {advice}")
            own.append([np.stack(example).tobytes() for example in examples] if size <= limit else [])
        rows = hosts.concatenate(own)
        if not any(rows):
            raise InputError(f"{table.name}: every text has more than {limit} tokens")
        if [] in rows:
            say(f"Left out {rows.count([])} row(s) of {table.name} that are too long.")
        return [Example(*np.frombuffer(data, np.int32).reshape(3, -1)) for row in rows for data in row]

    def _checked_size(self, examples: list[Example]) -> int:
        """The tokens of the longest text."""
        vocab_size = self.model.architecture.vocab_size
        if any(x.targets.max(initial=-1) < 0 or x.tokens.max() >= vocab_size for x in examples):
            raise InputError("it has no token to learn, or one that the model has no embedding for")
        # A demonstration's last token is only a target.
        return max(int(example.positions.max()) for example in examples) + (1 if self.pairs else 2)

    def _reader(self, table: Table) -> Callable[[int], list[Example]]:
        model = self.model
        if not self.pairs:
            texts = demonstration_reader(table, model)
            return lambda row: [Example.next_tokens(*text) for text in texts(row)]
        sides, kind = preference_reader(table), input_kind(model, None)

        def encode(prompt: Prompt, reply: str) -> list[int]:
            if kind != "template" and isinstance(prompt, str):  # Raw text from the data may hold special tokens.
                prompt, reply = prompt + reply, ""
            return encode_input(model, kind, prompt, reply, ended=True).ids

        def pair(row: int) -> list[Example]:
            """Exactly what the model will read as a reward in `train`."""
            chosen, rejected = (encode(*side) for side in sides(row))
            return [Example.pair(chosen, rejected, pooled_at(model, chosen), pooled_at(model, rejected))]

        return pair

    def identity(self) -> dict[str, Any]:
        kind = "reward" if self.pairs else "sft"
        return (
            {"kind": kind} | self.config.fixed_settings() | {"model": self.base.fingerprint(), "data": self.fingerprint}
        )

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

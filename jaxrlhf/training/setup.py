"""Opening all the inputs of `train`."""

import functools

from jaxrlhf.errors import InputError, printable
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.prompts import load_prompts
from jaxrlhf.io.showing import CLOSE, OPEN, show_tokens
from jaxrlhf.io.tables import read_table
from jaxrlhf.rewards.scorer import Scorer
from jaxrlhf.sampling.sample import check_step_size
from jaxrlhf.training.config import RunConfig
from jaxrlhf.training.evaluation import Evaluator
from jaxrlhf.training.hardware import Hardware
from jaxrlhf.training.holdout import split_rows
from jaxrlhf.training.plan import Plan, make_plan
from jaxrlhf.training.pretraining import PretrainingText
from jaxrlhf.training.record import Record


class Setup:
    """The models, the prompts and the rewards, opened and checked against each other."""

    def __init__(self, config: RunConfig, record: Record) -> None:
        self.model = record.open_model(config.model, **config.model_options())
        if self.model.architecture.labels:
            raise InputError(f"{config.model} is a classifier, and `model` must be a causal language model")
        expected = config.data.expected_columns("prompt")
        table, held_out = read_table(config.data, expected), None
        if config.eval.holdout:
            table, held_out = map(table.select, split_rows(len(table), config.eval.holdout))
        elif config.eval.data:
            held_out = read_table(config.eval.data, expected)
        self.dataset = load_prompts(config.data, self.model, config.sampling.max_new_tokens, table)
        check_step_size(config.batch.rows, self.dataset.width + config.sampling.max_new_tokens)
        self.pretraining = PretrainingText(config.pretraining, self.model) if config.pretraining else None
        open_model = functools.partial(record.open_model, fused_attention=config.fused_attention)
        self.scorer = Scorer(config.rewards, self.dataset, config.sampling.max_new_tokens, open_model)
        self.evaluator = None
        if held_out:
            new_tokens = config.eval_sampling.max_new_tokens
            dataset = load_prompts(config.data, self.model, new_tokens, held_out)
            self.scorer.admit(dataset, new_tokens)
            self.evaluator = Evaluator(dataset, self.scorer, config, self.dataset.width)
        self.critic = open_model(config.critic.model) if config.critic.model else None
        if self.critic:
            _check_critic(self.critic, self.model, self.dataset.width + config.sampling.max_new_tokens)
        self.reward_models = [part.model for part in self.scorer.classifiers]

    def show(self, row: int, *, brief: bool = False, held_out: bool = False) -> str:
        dataset = self.evaluator.dataset if held_out and self.evaluator else self.dataset
        title = (
            f"{printable(dataset.table.where(row))}, as the model reads it. Its response follows at {OPEN}...{CLOSE}."
        )
        lines = [title, show_tokens(self.model.renderer.controls, dataset.encode([row])[0], brief=brief)]
        if self.model.tokenizer.chat_template and not dataset.is_chat:
            lines.append(
                "The prompts are raw text. With data.chat=true they would go through the model's chat template."
            )
        return "\n".join(lines)

    def leftover_lines(self) -> list[str]:
        """What the run leaves out of its data."""
        leftovers = self.dataset.leftovers
        lines = leftovers.lines(used_elsewhere=self.scorer.columns_read(self.dataset.table))
        if self.evaluator:
            held = self.evaluator.dataset
            lines += held.leftovers.lines([*leftovers.columns, *self.scorer.columns_read(held.table)], held_out=True)
        return lines + [printable(line) for part in self.scorer.classifiers for line in part.warnings.values()]

    def introduction(self, *, held_out: bool = False) -> str:
        """What a command shows at its start."""
        return "\n".join([self.show(0, brief=True, held_out=held_out), *self.leftover_lines()])

    def plan(self, config: RunConfig, hardware: Hardware) -> Plan:
        return make_plan(config, self.model, self.critic, self.reward_models, self.dataset.width, hardware)


def _check_critic(critic: Pretrained, policy: Pretrained, tokens: int) -> None:
    shape, name = critic.architecture, critic.source.name
    if not shape.causal or len(shape.labels) != 1:
        raise InputError(f"critic.model: {name} must be a decoder with a score head of one output")
    usable = {token: index for token, index in critic.tokenizer.get_vocab().items() if index < shape.vocab_size}
    if not policy.tokenizer.get_vocab().items() <= usable.items():
        raise InputError(f"critic.model: {name} must have the policy's tokenizer, since it reads the policy's ids")
    if tokens > shape.context:
        raise InputError(
            f"critic.model: prompt and response need {tokens} tokens, and {name} has a context of {shape.context}"
        )

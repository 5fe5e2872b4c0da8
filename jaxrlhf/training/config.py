"""A run's settings."""

import io
from pathlib import Path
from typing import Any, Self

import pydantic
from pydantic import Field
from ruamel.yaml import YAML

from jaxrlhf.io.columns import ExampleConfig
from jaxrlhf.io.prompts import DataConfig
from jaxrlhf.io.tables import TableConfig
from jaxrlhf.learning.config import LearningConfig
from jaxrlhf.limits import MAX_BATCH
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.settings import Settings

_FREE_ON_RESUME = {
    "output_dir",
    "steps",
    "max_skipped_updates",
    "fused_attention",
    "mesh",
    "checkpoint",
    "logging",
    "compute",
    "eval",
}
_COUNTED_BY_CONTENT = {"model", "revision", "tokenizer", "data", "pretraining"}


class MeshConfig(Settings):
    """Devices that the given sizes leave over go to the first of fsdp, data and tensor that is not given."""

    data: int | None = Field(None, ge=1)
    """Shards the batch."""
    fsdp: int | None = Field(None, ge=1)
    """Shards the batch, the weights and the optimiser state."""
    tensor: int | None = Field(None, ge=1)
    """Shards heads, MLP width and vocabulary, in decoding too."""


class CheckpointConfig(Settings):
    every: int = Field(50, ge=1)
    """Steps between checkpoints. There is also one at the end, and one when the run is asked to stop."""
    every_minutes: float | None = Field(15.0, gt=0)
    """Also save after the first step that ends this long after the last save; null turns this off."""
    keep: int = Field(2, ge=1)
    """How many of the newest to keep."""
    watch_preemption: bool | None = None
    """Ask Google Cloud's metadata server each second whether the VM is being preempted. By default, on TPUs only."""


class LoggingConfig(Settings):
    samples: int = Field(4, ge=0)
    """Responses of each step to write to `samples.jsonl`."""
    profile_step: int | None = Field(None, ge=1)
    """Write a trace of this step to `profile/`, for XProf or Perfetto."""
    tensorboard: bool = False
    """Also write the metrics to `tensorboard/`. It needs the extra of that name."""
    wandb: str | None = Field(None, pattern=r"^[^/\\#?%:]+$", max_length=128)
    """The Weights & Biases project to send the settings and metrics to. It needs the extra of that name."""


class ModelConfig(Settings):
    model: str
    """The model's hub id or folder."""
    revision: str | None = None
    """Its branch, tag or commit on the hub."""
    tokenizer: str | None = None
    """A hub id or folder to take the tokenizer from instead."""
    chat_template: str | None = None
    """A Jinja template, or a `.jinja` file, to use instead of the tokenizer's."""
    chat_template_arguments: dict[str, pydantic.JsonValue] = Field(default={})
    """Variables for the template, such as `enable_thinking`."""
    stop_ids: tuple[int, ...] | None = None
    """The ids that end a response. By default the model's EOS ids and its template's end of turn."""
    fused_attention: bool = True
    """Use the accelerator's attention kernel where it applies."""

    @pydantic.field_validator("chat_template")
    @classmethod
    def _read_template(cls, template: str | None) -> str | None:
        try:
            template = Path(template).read_text("utf-8-sig") if template and template.endswith(".jinja") else template
        except OSError as error:
            raise ValueError(f"cannot read {template}: {error.strerror}") from error
        if template is not None and "messages" not in template:
            raise ValueError("expected a Jinja template over `messages`, or a file whose name ends in .jinja")
        return template

    def model_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ModelConfig.model_fields if name != "model"}


class EvalConfig(Settings):
    """Evaluation on every held-out row, during the run and after its last step."""

    holdout: int | None = Field(None, ge=0)
    """Set this many rows of `data` aside. For `reward`, by default a twentieth, up to 1,000."""
    every: int = Field(50, ge=1)
    """Steps between evaluations."""
    keep_best: bool = False
    """Keep the model with the best held-out score, accuracy or loss so far, under `best/`."""

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.holdout and getattr(self, "data", None):
            raise ValueError("give either data or holdout")
        return self


class EvalSamplingConfig(SamplingConfig):
    """What is not given is as in training."""

    greedy: bool = False
    """Always take the likeliest token."""


class PolicyEvalConfig(EvalConfig):
    __doc__ = EvalConfig.__doc__
    data: TableConfig | None = None
    sampling: EvalSamplingConfig = EvalSamplingConfig()

    @pydantic.field_serializer("sampling")
    def _only_what_was_given(self, sampling: EvalSamplingConfig) -> dict[str, Any]:
        return sampling.model_dump(exclude_unset=True)


class SupervisedEvalConfig(EvalConfig):
    __doc__ = EvalConfig.__doc__
    data: TableConfig | None = None


class PretrainingConfig(TableConfig):
    """Text for `algorithm.pretraining_coef`."""

    column: str = "text"
    """The column of text."""
    rows: int = Field(16, ge=1, le=MAX_BATCH)
    """Texts in each update."""
    tokens: int = Field(512, ge=1)
    """Of a longer text, a window of this many tokens at a random place."""


class SupervisedBatchConfig(Settings):
    size: int = Field(16, ge=1, le=MAX_BATCH)
    """Texts or pairs in a step, over all devices."""


class JobConfig(LearningConfig, ModelConfig):
    """What every kind of training has."""

    output_dir: str
    """Where the run is written, and resumed from: a folder, or gs://bucket/path."""
    steps: int = Field(ge=1)
    """Steps in all. Raise it to go on with a finished run."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes the order of the data and every draw."""
    max_skipped_updates: int = Field(5, ge=1)
    """Stop after this many updates in a row that were skipped for not being finite, or steps in a row that made no
    update at all."""
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    eval: EvalConfig = EvalConfig()

    @pydantic.field_validator("output_dir", mode="before")
    @classmethod
    def _absolute(cls, folder: Any) -> Any:
        if not isinstance(folder, str | Path | int) or folder == "":
            raise ValueError("expected a folder")
        if "://" not in str(folder):
            return str(Path(str(folder)).expanduser().resolve())
        if not str(folder).startswith("gs://") or "/" not in str(folder).removeprefix("gs://").rstrip("/"):
            raise ValueError("the only kind of URL that works is gs://bucket/path")
        return str(folder).rstrip("/")

    def fixed_settings(self) -> dict[str, Any]:
        """Those that a resume must not change."""
        settings = self.model_dump(mode="json", exclude=_FREE_ON_RESUME | _COUNTED_BY_CONTENT, fallback=_type_name)
        return settings | {
            "lora": self.lora and str(self.lora.model_dump(exclude={"merge"})),
            "eval": {"holdout": self.eval.holdout},
        }

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", fallback=_type_name)

    def to_yaml(self) -> str:
        settings, stream = self.to_dict(), io.StringIO()
        YAML().dump({key: settings[key] for key in ("model", "output_dir", "steps", "data")} | settings, stream)
        return stream.getvalue()


class RunConfig(PPOConfig, JobConfig):
    data: DataConfig
    rewards: tuple[RewardConfig, ...] = Field(min_length=1)
    pretraining: PretrainingConfig | None = None
    eval: PolicyEvalConfig = PolicyEvalConfig()

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.pretraining is None) != (self.algorithm.pretraining_coef == 0):
            raise ValueError("algorithm.pretraining_coef and `pretraining` go together")
        if self.eval.keep_best and not (self.eval.data or self.eval.holdout):
            raise ValueError("eval.keep_best needs eval.data or eval.holdout")
        return self

    @property
    def eval_sampling(self) -> SamplingConfig:
        given = self.eval.sampling.model_dump(exclude_unset=True, exclude={"greedy"})
        settings: dict[str, Any] = (
            self.sampling.model_dump() | given | ({"top_k": None, "top_p": None} if self.eval.sampling.greedy else {})
        )
        return SamplingConfig(
            **settings | {"min_new_tokens": min(settings["min_new_tokens"], settings["max_new_tokens"])}
        )

    @pydantic.field_validator("rewards")
    @classmethod
    def _something_to_learn_from(cls, rewards: tuple[RewardConfig, ...]) -> tuple[RewardConfig, ...]:
        if not any(reward.weight for reward in rewards):
            raise ValueError("every weight is 0, so there is nothing to learn from")
        return rewards

    @property
    def ppo(self) -> PPOConfig:
        """The part that the compiled step depends on."""
        return PPOConfig.model_construct(**{name: getattr(self, name) for name in PPOConfig.model_fields})


class SFTConfig(JobConfig):
    data: ExampleConfig
    batch: SupervisedBatchConfig = SupervisedBatchConfig()
    eval: SupervisedEvalConfig = SupervisedEvalConfig()

    @property
    def learning(self) -> LearningConfig:
        """The part that the compiled step depends on."""
        return LearningConfig(**{name: getattr(self, name) for name in LearningConfig.model_fields})


class RewardModelConfig(SFTConfig):
    centering: float = Field(0.01, ge=0)
    """For `reward` only: the weight of (chosen + rejected)^2, which keeps scores centred on zero."""


def _type_name(value: Any) -> str:
    return type(value).__name__

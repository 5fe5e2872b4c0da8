"""The settings of one PPO step."""

from typing import Literal, Self

import pydantic
from pydantic import Field

from jaxrlhf.errors import InputError
from jaxrlhf.models.lora import LoRAConfig
from jaxrlhf.sampling import SamplingConfig
from jaxrlhf.settings import Settings
from jaxrlhf.sharding import platform


class BatchConfig(Settings):
    prompts: int = Field(16, ge=1)
    """Prompts in a step, over all devices."""
    samples_per_prompt: int = Field(1, ge=1)
    """Responses drawn for each prompt."""
    epochs: int = Field(1, ge=1)
    """Passes over a step's responses."""
    minibatches: int = Field(1, ge=1)
    """Optimiser updates in each pass."""

    @property
    def rows(self) -> int:
        return self.prompts * self.samples_per_prompt

    def check_divides(self, rows: int, shards: int) -> None:
        if rows % (self.minibatches * shards):
            devices = f" on each of {shards} devices (mesh data x fsdp)" if shards > 1 else ""
            raise InputError(
                f"batch: {rows} responses (prompts x samples_per_prompt) do not divide into "
                f"{self.minibatches} minibatches{devices}"
            )


class AlgorithmConfig(Settings):
    name: Literal["ppo"] = "ppo"
    """The advantage estimator."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount per token."""
    lam: float | None = Field(None, ge=0, le=1)
    """GAE's lambda. By default 0.95, or 1 with a per-prompt critic."""
    clip: float = Field(0.2, gt=0)
    """How far the probability ratio may move from 1 before its gradient stops."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    whiten_advantages: bool = True
    """Give a step's advantages mean 0 and variance 1."""


class CriticConfig(Settings):
    kind: Literal["shared", "separate"] = "shared"
    """A value head on the policy, or on a second copy of the model."""
    model: str | None = None
    """A reward model with one output and the policy's tokenizer, for a separate critic to start from."""
    per: Literal["token", "prompt"] = "token"
    """A value for each token, from the prompt and the response before it; or one baseline, from the prompt alone."""
    coef: float = Field(0.1, ge=0)
    """The weight of the value loss."""
    clip: float | None = Field(0.2, gt=0)
    """How far a value may move within a step before its gradient stops; null turns this off."""

    @pydantic.model_validator(mode="after")
    def _own_model_is_separate(self) -> Self:
        if self.model is not None and self.kind != "separate":
            raise ValueError("a critic that starts from a model needs kind: separate")
        return self


class KLConfig(Settings):
    coef: float = Field(0.05, ge=0)
    """The weight of the KL penalty; with a target, its starting value."""
    target: float | None = Field(None, gt=0)
    """The `kl/sequence` to steer towards. It makes the coefficient adaptive."""
    horizon: int = Field(10_000, ge=1)
    """The responses over which an adaptive coefficient moves by at most about 20%."""
    placement: Literal["reward", "loss"] = "reward"
    """Subtract the penalty from each token's reward, or recompute it in each minibatch's loss."""
    estimator: Literal["k1", "k2", "k3", "exact"] | None = None
    """In the reward, only k1. In the loss, k2 (the default), k3 or exact."""

    @pydantic.model_validator(mode="after")
    def _sound(self) -> Self:
        if self.placement == "reward" and self.estimator not in (None, "k1"):
            raise ValueError(f"estimator {self.estimator} gives the wrong gradient in the reward: use k1 there")
        if self.placement == "loss" and self.estimator == "k1":
            raise ValueError("the gradient of k1 in the loss ignores the reference: use k2, k3 or exact there")
        if self.target is not None and self.coef == 0:
            raise ValueError("a target needs a coef above 0, since the controller only multiplies it")
        return self


class ScoreConfig(Settings):
    """What is done to each response's total score, in this order, before `unfinished` and the KL penalty."""

    normalize: bool = False
    """Give a step's scores mean 0 and variance 1."""
    clip: float | None = Field(None, gt=0)
    """Keep scores within plus and minus this."""


class UnfinishedConfig(Settings):
    """What becomes of a response that reaches `max_new_tokens` with no stop token. By default it keeps its score."""

    penalty: float = Field(0.0, ge=0)
    """Subtract this from its score."""
    score: float | None = None
    """Give it this score instead."""
    drop: bool = False
    """Leave it out of the loss."""

    @pydantic.model_validator(mode="after")
    def _one_treatment(self) -> Self:
        if (self.penalty > 0) + (self.score is not None) + self.drop > 1:
            raise ValueError("set only one of penalty, score and drop")
        return self


class OptimizerConfig(Settings):
    """AdamW."""

    learning_rate: float = Field(3e-6, ge=0)
    """The rate after warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """PPO steps over which the rate rises linearly."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to zero after warm-up."""
    decay_steps: int | None = Field(None, ge=1)
    """PPO steps over which it falls. It is apart from `steps`, so that a longer run has the same beginning."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Scale gradients down to this global norm; null turns this off."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled decay, of matrices only."""
    b1: float = Field(0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    b2: float = Field(0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    eps: float = Field(1e-8, gt=0)
    """Added to Adam's denominator."""

    @pydantic.model_validator(mode="after")
    def _schedule_has_a_length(self) -> Self:
        if (self.schedule == "constant") != (self.decay_steps is None):
            raise ValueError("a linear or cosine schedule and decay_steps go together")
        return self


class ComputeConfig(Settings):
    """Speed against memory. These change results only by rounding."""

    dtype: Literal["float32", "bfloat16"] | None = None
    """Of activations and frozen weights: by default float32 on CPU, else bfloat16. Trained weights are float32."""
    microbatch_tokens: int | None = Field(None, ge=1)
    """Tokens per device in one pass, or one row if that is more: by default 512 on CPU, else 4,096."""
    logit_tokens: int | None = Field(None, ge=1)
    """Tokens per device whose logits exist at once (at least one a row): by default 256 on CPU, else 1,024."""
    remat: bool | None = None
    """Recompute each layer in the backward pass. A run does so if memory needs it; a bare step, on accelerators."""
    recompute_logprobs: bool = False
    """Take the old log-probs from one more pass like the training pass, not from the sampler. It removes their gap."""


class PPOConfig(Settings):
    """Each group may be given as a dict: `PPOConfig(kl={"coef": 0.2})`."""

    sampling: SamplingConfig = SamplingConfig()
    batch: BatchConfig = BatchConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    kl: KLConfig = KLConfig()
    score: ScoreConfig = ScoreConfig()
    unfinished: UnfinishedConfig = UnfinishedConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoRAConfig | None = None
    compute: ComputeConfig = ComputeConfig()

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        self.batch.check_divides(self.batch.rows, shards=1)
        if self.critic.per == "prompt" and self.lam < 1:
            raise ValueError("algorithm.lam below 1 would bias a per-prompt critic: leave it out or set it to 1")
        if self.kl.target is not None and self.kl.horizon < self.batch.rows:
            raise ValueError(f"kl.horizon {self.kl.horizon} is less than one step's {self.batch.rows} responses")
        return self

    @property
    def lam(self) -> float:
        default = 0.95 if self.critic.per == "token" else 1.0
        return default if self.algorithm.lam is None else self.algorithm.lam

    @property
    def kl_estimator(self) -> str:
        return self.kl.estimator or ("k1" if self.kl.placement == "reward" else "k2")

    @property
    def dtype(self) -> str:
        return self.compute.dtype or ("float32" if _on_cpu() else "bfloat16")

    @property
    def microbatch_tokens(self) -> int:
        return self.compute.microbatch_tokens or (512 if _on_cpu() else 4096)

    @property
    def logit_tokens(self) -> int:
        return self.compute.logit_tokens or (256 if _on_cpu() else 1024)

    @property
    def remat(self) -> bool:
        return not _on_cpu() if self.compute.remat is None else self.compute.remat

    def resolved(self) -> Self:
        """A copy that spells out the defaults which depend on other settings or on the backend."""
        compute = {name: getattr(self, name) for name in ("dtype", "microbatch_tokens", "logit_tokens", "remat")}
        groups = {"algorithm": {"lam": self.lam}, "kl": {"estimator": self.kl_estimator}, "compute": compute}
        return self.model_copy(update={name: getattr(self, name).model_copy(update=groups[name]) for name in groups})


def _on_cpu() -> bool:
    return platform() == "cpu"

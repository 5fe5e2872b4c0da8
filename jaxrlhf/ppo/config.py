"""The settings of one PPO step."""

from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from jaxrlhf.errors import InputError
from jaxrlhf.learning.config import LearningConfig
from jaxrlhf.limits import MAX_BATCH, MAX_EPOCHS
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.settings import Settings

_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "grpo": {
        "algorithm": {"denominator": "sequence", "whiten_advantages": False},
        "kl": {"coef": 0.04, "placement": "loss"},
        "batch": {"samples_per_prompt": 8},
        "optimizer": {"learning_rate": 1e-6},
    },
    "rloo": {
        "algorithm": {"denominator": "constant", "whiten_advantages": False},
        "kl": {"coef": 0.03},
        "batch": {"samples_per_prompt": 4},
        "optimizer": {"learning_rate": 1e-6},
    },
}
"""Where an algorithm's defaults differ from PPO's."""


class BatchConfig(Settings):
    prompts: int = Field(16, ge=1, le=MAX_BATCH)
    """Prompts in a step, over all devices."""
    samples_per_prompt: int = Field(1, ge=1, le=MAX_BATCH)
    """Responses drawn for each prompt."""
    epochs: int = Field(1, ge=1, le=MAX_EPOCHS)
    """Passes over a step's responses."""
    minibatches: int = Field(1, ge=1)
    """Optimiser updates in each pass."""

    @property
    def rows(self) -> int:
        return self.prompts * self.samples_per_prompt

    @property
    def updates(self) -> int:
        return self.epochs * self.minibatches

    def check_divides(self, rows: int, shards: int) -> None:
        if rows % (self.minibatches * shards):
            devices = f" on each of {shards} devices (mesh data x fsdp)" if shards > 1 else ""
            raise InputError(
                f"batch: {rows} responses (prompts x samples_per_prompt) do not divide into "
                f"{self.minibatches} minibatches{devices}"
            )


class AlgorithmConfig(Settings):
    name: Literal["ppo", "grpo", "rloo"] = "ppo"
    """The advantage estimator. GRPO and RLOO have no critic, and change some defaults to their papers'."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount per token."""
    lam: float | None = Field(None, ge=0, le=1)
    """GAE's lambda, for the advantages. By default 1, with which a score reaches every token of a long response."""
    clip: float = Field(0.2, gt=0)
    """How far the probability ratio may move from 1 before its gradient stops."""
    clip_high: float | None = Field(None, gt=0)
    """The same above 1, if it differs."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, a ratio above this has no gradient either."""
    ratio: Literal["token", "sequence"] = "token"
    """Each token's own, or the geometric mean over its response."""
    denominator: Literal["token", "sequence", "constant"] = "token"
    """Of the loss: all tokens; each response's tokens, then the responses; or responses x `max_new_tokens`."""
    scale_by_std: bool = True
    """GRPO divides by the group's standard deviation."""
    max_approx_kl: float | None = Field(None, gt=0)
    """End a step's updates at the first minibatch whose `policy/approx_kl` is above this."""
    pretraining_coef: float = Field(0.0, ge=0)
    """The weight of the language-model loss on the `pretraining` text."""
    whiten_rewards: bool = False
    """Divide a step's per-token rewards by their standard deviation."""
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
    fit: Literal["least_squares", "gradient"] | None = None
    """How the value head learns. By default it is refitted by least squares after each step. It is trained by gradient
    if it comes from a `model`, or if a shared critic is given a `learning_rate`."""
    lam: float = Field(1.0, ge=0, le=1)
    """GAE's lambda, for the returns that the critic is fitted to. At 1 they are the rewards that really followed."""
    learning_rate: float | None = Field(None, ge=0)
    """Of a separate trunk, and of a head that is trained by gradient. By default, the policy's."""
    warmup_steps: int = Field(0, ge=0)
    """Steps at the start in which only the critic learns."""
    coef: float = Field(0.1, ge=0)
    """The weight of the value loss."""
    clip: float | None = Field(None, gt=0)
    """How far a value may move within a step before its gradient stops. By default there is no limit."""

    @pydantic.model_validator(mode="after")
    def _own_model_is_separate(self) -> Self:
        if self.model is not None and self.kind != "separate":
            raise ValueError("a critic that starts from a model needs kind: separate")
        if self.fit == "least_squares" and self.kind == "shared" and self.learning_rate is not None:
            raise ValueError("a shared head that is refitted by least squares has no learning_rate")
        return self


class KLConfig(Settings):
    coef: float = Field(0.02, ge=0)
    """The weight of the KL penalty; with a target, its starting value."""
    target: float | None = Field(None, gt=0)
    """The `kl/sequence` to steer towards. It makes the coefficient adaptive."""
    horizon: int = Field(10_000, ge=1)
    """The responses over which an adaptive coefficient moves by at most about 20%."""
    placement: Literal["reward", "loss"] = "reward"
    """Subtract the penalty from each token's reward, or recompute it in each minibatch's loss."""
    estimator: Literal["k1", "k2", "k3", "exact"] | None = None
    """In the reward, only k1. In the loss, k2 (the default), k3 (GRPO's default) or exact."""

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


class PPOConfig(LearningConfig):
    """Each group may be given as a dict: `PPOConfig(kl={"coef": 0.2})`."""

    sampling: SamplingConfig = SamplingConfig()
    batch: BatchConfig = BatchConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    critic: CriticConfig = CriticConfig()
    kl: KLConfig = KLConfig()
    score: ScoreConfig = ScoreConfig()
    unfinished: UnfinishedConfig = UnfinishedConfig()

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _with_algorithm_defaults(cls, settings: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        def given(group: str) -> Any:
            value = settings.get(group, {})
            return value.model_dump(exclude_unset=True) if isinstance(value, Settings) else value

        if not isinstance(settings, dict) or not isinstance(given("algorithm"), dict):
            return validate(settings)
        defaults = _DEFAULTS.get(str(given("algorithm").get("name")), {})
        groups = [group for group in defaults if isinstance(given(group), dict)]
        config = validate(settings | {group: defaults[group] | given(group) for group in groups})
        for group in groups:  # These remain defaults, which a resumed run may replace with those that it recorded.
            getattr(config, group).model_fields_set.intersection_update(given(group))
        return config

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch.rows > MAX_BATCH:
            raise ValueError(f"batch: a step has {self.batch.rows:,} responses, and the limit is {MAX_BATCH:,}")
        self.batch.check_divides(self.batch.rows, shards=1)
        if not self.has_critic and self.batch.samples_per_prompt < 2:
            raise ValueError(
                f"{self.algorithm.name} compares a prompt's samples: set batch.samples_per_prompt to 2 or more"
            )
        # A run's config.yaml spells out these three, whatever its algorithm.
        asks_for_critic = self.critic.model_dump(exclude_defaults=True, exclude={"clip", "fit", "lam"})
        if not self.has_critic and (asks_for_critic or self.algorithm.gamma < 1):
            raise ValueError(
                f"{self.algorithm.name} has no critic and no discount: leave out `critic` and algorithm.gamma"
            )
        if self.critic.per == "prompt" and min(self.lam, self.critic.lam) < 1:
            raise ValueError("a lam below 1 would bias a per-prompt critic: leave it out or set it to 1")
        if self.kl.target is not None and self.kl.horizon < self.batch.rows:
            raise ValueError(f"kl.horizon {self.kl.horizon} is less than one step's {self.batch.rows} responses")
        return self

    @property
    def lam(self) -> float:
        return 1.0 if self.algorithm.lam is None else self.algorithm.lam

    @property
    def critic_fit(self) -> str:
        critic = self.critic
        head_has_a_rate = critic.kind == "shared" and critic.learning_rate is not None
        return critic.fit or ("gradient" if critic.model or head_has_a_rate else "least_squares")

    @property
    def refits_head(self) -> bool:
        """Whether there is a value head that learns by least squares."""
        return self.has_critic and self.critic_fit == "least_squares"

    @property
    def kl_estimator(self) -> str:
        in_loss = "k3" if self.algorithm.name == "grpo" else "k2"
        return self.kl.estimator or ("k1" if self.kl.placement == "reward" else in_loss)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.name == "ppo"

    def resolved(self) -> Self:
        groups: dict[str, dict[str, Any]] = {
            "algorithm": {"lam": self.lam},
            "critic": {"fit": self.critic_fit},
            "kl": {"estimator": self.kl_estimator},
        }
        return (
            super()
            .resolved()
            .model_copy(update={name: getattr(self, name).model_copy(update=groups[name]) for name in groups})
        )

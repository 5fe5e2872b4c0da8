"""The settings that every kind of training has."""

from typing import Literal, Self

import pydantic
from pydantic import Field

from jaxrlhf.models.lora import LoRAConfig
from jaxrlhf.settings import Settings
from jaxrlhf.sharding import platform


class OptimizerConfig(Settings):
    """AdamW. Policy and critic each have their own, and are clipped apart."""

    learning_rate: float = Field(3e-6, ge=0)
    """The rate after warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises linearly."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to zero after warm-up."""
    decay_steps: int | None = Field(None, ge=1)
    """Steps over which it falls. It is apart from `steps`, so that a longer run has the same beginning."""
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
    """Tokens per device in one pass: by default 512 on CPU, else 4,096. A pass always has room for one prompt and
    response, or for one and a half if samples share a prompt."""
    logit_tokens: int | None = Field(None, ge=1)
    """Tokens per device whose logits exist at once: by default 128 on CPU, else 1,024."""
    remat: bool | None = None
    """Recompute each layer in the backward pass. A run does so if memory needs it; a bare step, on accelerators."""
    recompute_logprobs: bool = False
    """Take the old log-probs from one more pass like the training pass, not from the sampler. It removes their gap."""


class LearningConfig(Settings):
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoRAConfig | None = None
    compute: ComputeConfig = ComputeConfig()

    @property
    def dtype(self) -> str:
        return self.compute.dtype or ("float32" if _on_cpu() else "bfloat16")

    @property
    def microbatch_tokens(self) -> int:
        return self.compute.microbatch_tokens or (512 if _on_cpu() else 4096)

    @property
    def logit_tokens(self) -> int:
        return self.compute.logit_tokens or (128 if _on_cpu() else 1024)

    @property
    def remat(self) -> bool:
        return not _on_cpu() if self.compute.remat is None else self.compute.remat

    def resolved(self) -> Self:
        """A copy that spells out the defaults which depend on other settings or on the backend."""
        compute = {name: getattr(self, name) for name in ("dtype", "microbatch_tokens", "logit_tokens", "remat")}
        return self.model_copy(update={"compute": self.compute.model_copy(update=compute)})


def _on_cpu() -> bool:
    return platform() == "cpu"

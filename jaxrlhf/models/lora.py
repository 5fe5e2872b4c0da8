"""Low-rank adapters: small trained matrices beside a frozen model's own."""

from typing import Literal

import jax
import jax.numpy as jnp
import pydantic
from flax import traverse_util
from jaxtyping import PRNGKeyArray, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.limits import MAX_LORA_RANK
from jaxrlhf.settings import Settings

Target = Literal["query", "key", "value", "output", "gate", "up", "down"]


class LoRAConfig(Settings):
    """If this group is given, only adapters are trained, and the reference is the frozen base itself."""

    rank: int = pydantic.Field(16, ge=1, le=MAX_LORA_RANK)
    """Of each adapter."""
    alpha: float = pydantic.Field(32.0, gt=0)
    """An adapter's product is scaled by alpha / rank."""
    targets: tuple[Target, ...] = pydantic.Field(
        ("query", "key", "value", "output", "gate", "up", "down"), min_length=1
    )
    """The matrices of each layer to adapt, of those that the model has."""
    merge: bool = True
    """Export the merged model as well as the adapter."""


def init_adapters(base: PyTree, config: LoRAConfig, key: PRNGKeyArray) -> PyTree:
    """A is random and B is zero, so the adapted model starts as the base. The tree follows the base's."""
    adapters = {}
    for index, (path, x) in enumerate(sorted(traverse_util.flatten_dict({"trunk": base["trunk"]}).items())):
        if path[-1] == "kernel" and path[-2] in config.targets:
            (inputs, outputs), bound = x.shape, len(x) ** -0.5
            first = jax.random.uniform(
                jax.random.fold_in(key, index), (inputs, config.rank), jnp.float32, -bound, bound
            )
            adapters[path[:-1]] = {"lora_a": first, "lora_b": jnp.zeros((config.rank, outputs), jnp.float32)}
    if not adapters:
        raise InputError(f"lora.targets: this model has none of {', '.join(config.targets)}")
    return traverse_util.unflatten_dict(adapters)


def adapt(base: PyTree, trained: PyTree, config: LoRAConfig | None) -> PyTree:
    """The weights that a model runs on: `base` with the `trained` adapters beside it; without LoRA, `trained`.

    Nothing is merged, which would copy the base and, in bfloat16, round small changes away.
    """
    if config is None:
        return trained
    scale = config.alpha / config.rank
    scaled = {path: x * scale if path[-1] == "lora_b" else x for path, x in traverse_util.flatten_dict(trained).items()}
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(base) | scaled)

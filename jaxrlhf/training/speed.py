"""How much arithmetic a step needs, and how much of the devices' peak that is."""

import functools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.ops.product import matmul_precision
from jaxrlhf.ppo.config import PPOConfig


def trunk_flops(shape: Architecture) -> int:
    """Of one token's forward pass through the layers' matrices. Attention's own products are left out."""
    return (
        2 * shape.layers * sum(x.size for x in jax.tree.leaves(param_shapes(shape)["trunk"]["layer_0"]) if x.ndim == 2)
    )


def head_flops(shape: Architecture) -> int:
    return 2 * shape.vocab_size * shape.hidden_size


def ppo_flops(
    policy: Architecture,
    config: PPOConfig,
    prompt_tokens: int,
    new_tokens: int,
    *,
    critic: Architecture,
    rewards: Sequence[Architecture] = (),
) -> float:
    """What a step cannot do without: no padding, no recomputation, and each prompt once for all its samples.

    `prompt_tokens` counts a prompt for each of its samples.
    """
    tokens = prompt_tokens / config.batch.samples_per_prompt + new_tokens
    forward, update = (
        trunk_flops(policy) * tokens + head_flops(policy) * new_tokens,
        config.batch.epochs * (2 if config.lora else 3),
    )
    of_critic = trunk_flops(critic) * tokens * (1 + update) if config.critic.kind == "separate" else 0
    return forward * (2 + update) + of_critic + sum(map(trunk_flops, rewards)) * (prompt_tokens + new_tokens)


@functools.cache
def measure_peak_flops(dtype: str) -> float:
    """One device's best rate on a large matrix product. It takes a fraction of a second."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    x, seconds = jnp.ones((size, size), dtype), []
    for _ in range(12):
        started = time.perf_counter()
        jnp.dot(x, x, precision=matmul_precision(x.dtype)).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)

"""Fused attention, which never builds the [time, time] scores: splash attention on TPU, cuDNN's on GPU."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrlhf.sharding import partition, platform

_TILE = 128


@dataclasses.dataclass(frozen=True)
class AttentionRule:
    """What a query sees within its segment, and how its scores are shaped."""

    scale: float
    causal: bool = True
    window: int | None = None
    """A causal query sees this many tokens at most, itself included."""
    softcap: float | None = None
    """Scores become softcap tanh(scores / softcap)."""


Heads = Float[Array, "batch heads time size"]
Segments = Int[Array, "batch time"] | None
Kernel = Callable[[Heads, Heads, Heads, Segments, AttentionRule], Heads]


def choose_kernel(queries: Heads, rule: AttentionRule) -> Kernel | None:
    """The kernel of the platform being traced for, if it takes this input. Both multiply in bfloat16 only."""
    _, _, time, size = queries.shape
    if queries.dtype != jnp.bfloat16 or time < _TILE:
        return None
    if platform() == "tpu" and size % 64 == 0:
        return splash_attention
    if platform() == "gpu" and size % 8 == 0 and size <= 128 and rule.softcap is None and _ampere_or_later():
        return cudnn_attention
    return None


def run_kernel(
    kernel: Kernel, queries: Heads, keys: Heads, values: Heads, segments: Segments, rule: AttentionRule
) -> Heads:
    """Pads time to whole tiles, and gives each device its own rows and heads: XLA cannot partition a kernel."""
    time = queries.shape[2]
    padding = -time % _TILE
    if segments is None and not rule.causal:
        segments = jnp.zeros((len(queries), time), jnp.int32)
    if segments is not None:
        segments = jnp.pad(segments.astype(jnp.int32), [(0, 0), (0, padding)], constant_values=-1)
    padded = [jnp.pad(x, [(0, 0), (0, 0), (0, padding), (0, 0)]) for x in (queries, keys, values)]

    def local(queries: Heads, keys: Heads, values: Heads, segments: Segments) -> Heads:
        return kernel(queries, keys, values, segments, rule)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1:
        heads, rows = (partition(keys.shape, axes, mesh) for axes in (("batch", "heads"), ("batch",)))
        local = jax.shard_map(local, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)
    return local(padded[0], padded[1], padded[2], segments)[:, :, :time]


def splash_attention(
    queries: Heads, keys: Heads, values: Heads, segments: Segments, rule: AttentionRule, *, interpret: bool = False
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, time, _ = queries.shape
    mask: splash.Mask = splash.CausalMask((time, time)) if rule.causal else splash.FullMask((time, time))
    if rule.window:
        mask = splash.LocalMask((time, time), window_size=(rule.window - 1, 0), offset=0)
    block = math.gcd(time, 4 * _TILE)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        attn_logits_soft_cap=rule.softcap,
        interpret=interpret,
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    return jax.vmap(kernel)((queries.astype(jnp.float32) * rule.scale).astype(queries.dtype), keys, values, ids)


def cudnn_attention(queries: Heads, keys: Heads, values: Heads, segments: Segments, rule: AttentionRule) -> Heads:
    time_first = functools.partial(jnp.swapaxes, axis1=1, axis2=2)
    mixed = jax.nn.dot_product_attention(
        time_first(queries),
        time_first(keys),
        time_first(values),
        mask=None if segments is None else (segments[:, :, None] == segments[:, None, :])[:, None],
        scale=rule.scale,
        is_causal=rule.causal,
        local_window_size=(rule.window - 1, 0) if rule.window else None,
        implementation="cudnn",
    )
    return time_first(mixed)


def _ampere_or_later() -> bool:
    device = jax.local_devices()[0]
    if device.platform != "gpu":  # Lowering for a GPU that is elsewhere.
        return True
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8

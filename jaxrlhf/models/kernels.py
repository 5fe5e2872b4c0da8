"""Fused attention, which never builds the [time, time] scores: splash attention on TPU, cuDNN's on GPU."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrlhf.models.layout import Inputs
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
Kernel = Callable[[Heads, Heads, Heads, Inputs, AttentionRule], Heads]


def visibility(inputs: Inputs, rule: AttentionRule) -> Bool[Array, "#batch time time"]:
    """Which of the row's own tokens each query sees."""
    time = inputs.positions.shape[1]
    visible = jnp.tri(time, dtype=bool)[None] | (not rule.causal)
    if rule.window:
        visible &= inputs.positions[:, :, None] - inputs.positions[:, None, :] < rule.window
    if inputs.segments is not None:
        visible &= inputs.segments[:, :, None] == inputs.segments[:, None, :]
    if inputs.branches is not None:
        visible &= (inputs.branches[:, :, None] == inputs.branches[:, None, :]) | (inputs.branches[:, None, :] == 0)
    return visible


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
    kernel: Kernel, queries: Heads, keys: Heads, values: Heads, inputs: Inputs, rule: AttentionRule
) -> Heads:
    """Pads time to whole tiles, and gives each device its own rows and heads: XLA cannot partition a kernel."""
    time = queries.shape[2]
    padding = -time % _TILE
    if inputs.segments is None and not rule.causal:
        inputs = inputs._replace(segments=jnp.zeros_like(inputs.positions))
    inputs = jax.tree.map(lambda x: jnp.pad(x.astype(jnp.int32), [(0, 0), (0, padding)], constant_values=-1), inputs)
    padded = [jnp.pad(x, [(0, 0), (0, 0), (0, padding), (0, 0)]) for x in (queries, keys, values)]

    def local(queries: Heads, keys: Heads, values: Heads, inputs: Inputs) -> Heads:
        return kernel(queries, keys, values, inputs, rule)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1:
        heads, rows = (partition(keys.shape, axes, mesh) for axes in (("batch", "heads"), ("batch",)))
        local = jax.shard_map(local, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)
    return local(padded[0], padded[1], padded[2], inputs)[:, :, :time]


def splash_attention(
    queries: Heads, keys: Heads, values: Heads, inputs: Inputs, rule: AttentionRule, *, interpret: bool = False
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, time, _ = queries.shape
    block, queries = math.gcd(time, 4 * _TILE), (queries.astype(jnp.float32) * rule.scale).astype(queries.dtype)
    sizes = splash.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block)
    make = functools.partial(
        splash.make_splash_mha_single_device, block_sizes=sizes, attn_logits_soft_cap=rule.softcap, interpret=interpret
    )
    if inputs.branches is not None:  # Segment ids cannot express a shared prompt, so each row brings its own mask.

        def of_row(row: tuple[Array, ...]) -> Array:
            kernel = make(row[0][None])
            # Building it turns this flag into an array, which cannot then be tested while tracing.
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
            return kernel(*row[1:])

        return jax.lax.map(of_row, (visibility(inputs, rule), queries, keys, values))
    mask: splash.Mask = splash.CausalMask((time, time)) if rule.causal else splash.FullMask((time, time))
    if rule.window:
        mask = splash.LocalMask((time, time), window_size=(rule.window - 1, 0), offset=0)
    ids = None if inputs.segments is None else splash.SegmentIds(inputs.segments, inputs.segments)
    return jax.vmap(make(splash.MultiHeadMask([mask] * heads)))(queries, keys, values, ids)


def cudnn_attention(queries: Heads, keys: Heads, values: Heads, inputs: Inputs, rule: AttentionRule) -> Heads:
    mask = visibility(inputs, rule)[:, None] if inputs.segments is not None or rule.window else None
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    return attention(queries, keys, values, mask=mask, scale=rule.scale, is_causal=rule.causal).swapaxes(1, 2)


def _ampere_or_later() -> bool:
    device = jax.local_devices()[0]
    if device.platform != "gpu":  # Lowering for a GPU that is elsewhere.
        return True
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8

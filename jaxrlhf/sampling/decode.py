"""The decode loop."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.attention import KeyValues, Prefix
from jaxrlhf.models.heads import output_table
from jaxrlhf.models.layout import Inputs, Sequences
from jaxrlhf.models.packing import put
from jaxrlhf.models.transformer import run_decoder
from jaxrlhf.ops.draw import Draw, draw
from jaxrlhf.ops.head import HeadInput
from jaxrlhf.ops.masks import is_stop, length_mask, masked
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.sharding import constrain, shard_count

_STAGED_TOKENS = 128
_SHRINK = 4


class Samples(NamedTuple):
    """Tokens and log-probs are zero past each response's length."""

    responses: Sequences
    finished: Bool[Array, " batch"]
    """Whether the response ends with a stop token, and was not cut off."""
    logprobs: Float[Array, "batch response"]
    kept_ids: Int[Array, "batch response kept"] | None
    hidden: Float[Array, "batch response embed"]
    """The final hidden state that each token was drawn from."""


class _Rows(NamedTuple):
    """The state of the decode loop: an entry for each row."""

    key: PyTree
    start: Int[Array, " batch"]
    """The position of the prompt's last token."""
    token: Int[Array, " batch"]
    """The next input: the prompt's last token, and after that the last one drawn."""
    lengths: Int[Array, " batch"]
    finished: Bool[Array, " batch"]
    records: tuple[Draw, Array]
    cache: list[KeyValues]
    latest: list[KeyValues]
    """Of the last input. They enter the cache before it is next read: written after a read, it would be copied."""


def decode(
    params: PyTree,
    prefixes: list[Prefix],
    prompts: Sequences,
    key: PRNGKeyArray,
    architecture: Architecture,
    config: SamplingConfig,
) -> Samples:
    """Long responses are decoded in stages: the cache grows as it fills, and the last few rows go on alone."""
    batch, width, table = len(prompts.lengths), config.max_new_tokens, output_table(params)
    shards = math.gcd(batch, shard_count("batch"))
    can_stop = architecture.stop_ids and config.min_new_tokens < width
    few = batch // shards // _SHRINK if can_stop and width >= _STAGED_TOKENS else 0

    def draw_rows(keys: Array, step: Array, hidden: Array) -> tuple[Draw, Array]:
        logits = constrain(
            HeadInput(hidden, table, architecture.logit_softcap).logits(config.temperature), "batch", "vocab"
        )
        allowed = config.bans(architecture).allowed(step, len(table))
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
        return jax.vmap(lambda key, row: draw(key, row, allowed, config.top_k, config.top_p))(keys, logits), hidden

    def run(step: Array, rows: _Rows, prefixes: list[Prefix], size: int, until: int) -> tuple[Array, _Rows]:
        """With a cache of `size`, until it is full or no shard has more than `until` unfinished rows."""
        positions = rows.start[:, None] + jnp.arange(size)

        def advance(loop: tuple[Array, _Rows]) -> tuple[Array, _Rows]:
            step, rows = loop
            cache = constrain(_write(rows.cache, rows.latest, jnp.maximum(step - 1, 0), axis=2), "batch", "heads")
            filled = jnp.broadcast_to(jnp.arange(size) < step, positions.shape)
            seen = [(prompt, Prefix(cached, filled, positions)) for prompt, cached in zip(prefixes, cache, strict=True)]
            hidden, latest = run_decoder(
                params, architecture, Inputs(rows.token[:, None], rows.start[:, None] + step, None), seen
            )
            drawn, _ = record = draw_rows(rows.key, step, hidden[:, 0])
            return step + 1, rows._replace(
                token=drawn.token,
                lengths=rows.lengths + ~rows.finished,
                finished=rows.finished | is_stop(drawn.token, architecture.stop_ids),
                records=constrain(_write(rows.records, record, step, axis=1), "batch"),
                cache=cache,
                latest=latest,
            )

        def goes_on(loop: tuple[Array, _Rows]) -> Array:
            return (loop[0] < size) & ((~loop[1].finished).reshape(shards, -1).sum(-1).max() > until)

        grown = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, size - x.shape[2]), (0, 0)]), rows.cache)
        return jax.lax.while_loop(goes_on, advance, (step, rows._replace(cache=grown)))

    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch))
    record = jax.eval_shape(draw_rows, keys, 0, jnp.zeros((batch, architecture.hidden_size), table.dtype))
    empty = jnp.zeros((batch, architecture.kv_heads, 1, architecture.head_size), table.dtype)
    rows = _Rows(
        key=keys,
        start=prompts.lengths - 1,
        token=jnp.take_along_axis(prompts.tokens, prompts.lengths[:, None] - 1, 1)[:, 0].astype(jnp.int32),
        lengths=jnp.zeros(batch, jnp.int32),
        finished=jnp.zeros(batch, bool),
        records=jax.tree.map(lambda x: jnp.zeros((batch, width, *x.shape[1:]), x.dtype), record),
        cache=[KeyValues(empty, empty)] * architecture.layers,
        latest=[KeyValues(empty, empty)] * architecture.layers,
    )
    step = jnp.int32(0)
    for size in [width // 3, width] if width >= _STAGED_TOKENS else [width]:
        step, rows = run(step, rows, prefixes, size, until=few)
    if few:
        chosen = jnp.argsort(rows.finished.reshape(shards, -1), stable=True)[:, :few]
        _, last = run(step, _select(rows, chosen), _prefixes_of(prefixes, chosen, batch), width, until=0)
        rows = jax.tree.map(
            lambda x, y: put(x[:, None], chosen, y.reshape(shards, few, *y.shape[1:]))[:, 0],
            rows._replace(key=None),
            last._replace(key=None),
        )
    (drawn, hidden), real = rows.records, length_mask(rows.lengths, width)
    return Samples(
        Sequences(masked(drawn.token, real), rows.lengths),
        rows.finished,
        masked(drawn.logprob, real),
        drawn.kept_ids,
        hidden,
    )


def _select(tree: PyTree, chosen: Int[Array, "shards few"]) -> PyTree:
    """Each shard's `chosen` rows."""
    pick = jax.vmap(lambda x, index: x[index])
    return jax.tree.map(
        lambda x: pick(x.reshape(len(chosen), -1, *x.shape[1:]), chosen).reshape(-1, *x.shape[1:]), tree
    )


def _prefixes_of(prefixes: list[Prefix], chosen: Int[Array, "shards few"], batch: int) -> list[Prefix]:
    shards, prompts = len(chosen), len(prefixes[0].mask)
    if prompts % shards:  # Then every shard holds every prompt.
        chosen = (chosen + jnp.arange(shards)[:, None] * (batch // shards)).reshape(1, -1)
    return _select(prefixes, chosen // (batch // prompts))


def _write(buffers: PyTree, entries: PyTree, index: Array, axis: int) -> PyTree:
    return jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, index, axis), buffers, entries)

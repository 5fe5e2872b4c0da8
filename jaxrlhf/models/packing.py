"""Packing prompts and responses on the devices, so that no work is done on padding.

Each shard of the batch packs its own rows into passes of one shape, so nothing moves between devices, and only the
passes in use are run, so nothing recompiles. Responses to one prompt share its tokens where they share a row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layout import Inputs, Sequences, predictor_positions
from jaxrlhf.ops.masks import length_mask, masked
from jaxrlhf.sharding import constrain, shard_count

Index = Int[Array, "shards slots"]
"""Into a shard's flattened rows; -1 for none."""


class PassShape(NamedTuple):
    shards: int
    rows: int
    """Of each shard."""
    width: int
    shared: bool
    """Whether responses may share a prompt."""


def pass_shape(
    architecture: Architecture, batch: int, prompt: int, response: int, siblings: int, budget: int
) -> PassShape:
    """The shape for `budget` tokens on each device of the current mesh, and at least one prompt and response.

    A wider row spreads a prompt over more of its `siblings`, but attention costs more in it.
    """
    shards = math.gcd(batch, shard_count("batch"))
    # In a row of about this width, attention takes as long as a layer's matrices do.
    even = architecture.hidden_size + architecture.mlp_size * (2 + architecture.gated_mlp) / 4
    widths = {n: prompt + n * response for n in range(1, min(siblings, batch // shards) + 1)}
    budget = max(budget, 3 * (prompt + response) // 2 * (siblings > 1))  # A long prompt gains most from being shared.
    sharing = min(
        (n for n in widths if n == 1 or widths[n] <= budget), key=lambda n: widths[n] / n * (even + widths[n])
    )
    most = math.ceil(batch // shards / sharing)
    rows = math.ceil(most / math.ceil(most / max(1, budget // widths[sharing])))
    return PassShape(shards, rows, widths[sharing], sharing > 1)


class Pass(NamedTuple):
    inputs: Inputs
    """[shards x rows, width]"""
    origins: Index
    """For each input, its place in the rows of prompt and response side by side."""
    sources: Index
    """The response tokens that this pass predicts, all at the front."""
    predictors: Index
    """For each of those, the input whose output predicts it."""

    @property
    def used(self) -> Int[Array, ""]:
        """The most response tokens that any shard has."""
        return (self.sources >= 0).sum(-1).max()


def pack_passes(
    prompts: Sequences, responses: Sequences, needed: Bool[Array, " batch"], shape: PassShape
) -> tuple[Pass, Array | int]:
    """The `needed` rows as passes stacked on a leading axis, and how many of those are in use."""
    by_shard = constrain(
        jax.tree.map(
            lambda x: x.reshape(shape.shards, len(x) // shape.shards, *x.shape[1:]), (prompts, responses, needed)
        ),
        "batch",
    )
    passes, counts = jax.vmap(lambda *rows: _pack_shard(*rows, shape=shape), out_axes=(1, 0))(*by_shard)
    inputs = jax.tree.map(lambda x: x.reshape(len(x), -1, shape.width), passes.inputs)
    return constrain(passes._replace(inputs=inputs), None, "batch"), counts.max() if len(passes.origins) > 1 else 1


def _pack_shard(prompts: Sequences, responses: Sequences, needed: Array, *, shape: PassShape) -> tuple[Pass, Array]:
    (batch, prompt_width), response_width = prompts.tokens.shape, responses.tokens.shape[1]
    in_prompt, in_response = (length_mask(x.lengths, x.tokens.shape[1]) & needed[:, None] for x in (prompts, responses))
    tokens = jnp.concatenate([masked(prompts.tokens, in_prompt), masked(responses.tokens, in_response)], 1)
    repeats = (tokens[1:, :prompt_width] == tokens[:-1, :prompt_width]).all(-1) & (jnp.diff(in_prompt.sum(-1)) == 0)
    groups = jnp.cumsum(jnp.append(0, ~(repeats & shape.shared)))
    row, prompt_start, start, first_slot = _first_fit(in_prompt.sum(-1), in_response.sum(-1), groups, shape)

    size, count = shape.rows * shape.width, math.ceil(batch / shape.rows)
    base, steps = (row * shape.width)[:, None], jnp.arange(response_width)
    places = base + jnp.concatenate([prompt_start[:, None] + jnp.arange(prompt_width), start[:, None] + steps], 1)
    slots = (row // shape.rows * size + first_slot)[:, None] + steps

    def spread(values: Array, where: Array, real: Array, empty: int = 0) -> Array:
        flat = (
            jnp.full(count * size, empty, jnp.int32).at[jnp.where(real, where, count * size)].set(values, mode="drop")
        )
        return flat.reshape(count, size)

    def lay(of_prompt: Array, of_response: Array, empty: int = 0) -> Array:
        values = [jnp.broadcast_to(x, real.shape) for x, real in ((of_prompt, in_prompt), (of_response, in_response))]
        return spread(jnp.concatenate(values, 1), places, jnp.concatenate([in_prompt, in_response], 1), empty)

    inputs = Inputs(
        tokens=lay(tokens[:, :prompt_width], tokens[:, prompt_width:]),
        positions=lay(jnp.arange(prompt_width), prompts.lengths[:, None] + steps),
        segments=lay(prompt_start[:, None] + 1, prompt_start[:, None] + 1),
        branches=lay(jnp.int32(0), start[:, None] + 1) if shape.shared else None,
    )
    origins = jnp.arange(tokens.size).reshape(tokens.shape)
    predictors = base % size + predictor_positions(prompt_start + prompts.lengths, start, response_width)
    stacked = Pass(
        inputs,
        lay(origins[:, :prompt_width], origins[:, prompt_width:], -1),
        spread(jnp.arange(in_response.size).reshape(in_response.shape), slots, in_response, -1),
        spread(predictors, slots, in_response),
    )
    return stacked, jnp.where(needed, row // shape.rows + 1, 0).max()


def _first_fit(prompt_lengths: Array, lengths: Array, groups: Array, shape: PassShape) -> tuple[Array, ...]:
    """Longest group first, each response goes in the first row with room for it, and for its prompt if that is absent.

    Gives each one's row, where its prompt and it start there, and its first slot among its pass's response tokens.
    """
    batch = len(lengths)
    longest = jax.ops.segment_max(prompt_lengths + lengths, groups, batch)[groups]
    order = jnp.lexsort((-lengths, groups, -longest))

    def add(rows: PyTree, item: PyTree) -> tuple[PyTree, PyTree]:
        (used, last_group, last_start, slots), (prompt_length, length, group) = rows, item
        present = last_group == group
        ends = used + jnp.where(present, 0, prompt_length) + length
        row = jnp.argmax((ends <= shape.width) * (1 + present))
        prompt_start, within = jnp.where(present[row], last_start[row], used[row]), row // shape.rows
        after = (used.at[row].set(ends[row]), last_group.at[row].set(group), last_start.at[row].set(prompt_start))
        return (*after, slots.at[within].add(length)), (row, prompt_start, ends[row] - length, slots[within])

    zeros = jnp.zeros(batch, jnp.int32)
    _, placed = jax.lax.scan(
        add, (zeros, zeros - 1, zeros, zeros), (prompt_lengths[order], lengths[order], groups[order])
    )
    return tuple(x[jnp.argsort(order)] for x in placed)


def take(x: Array, index: Index) -> Array:
    """[rows, time, ...] -> [shards, slots, ...], with zero where there is no index."""
    flat = x.reshape(len(index), -1, *x.shape[2:])
    taken = jax.vmap(lambda x, index: x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False))(
        flat, index
    )
    return constrain(taken, "batch")


def put(x: Array, index: Index, values: Array) -> Array:
    """`x`, [rows, time, ...], with `values`, [shards, slots, ...], in the places that `take` would take them from."""
    flat = x.reshape(len(index), -1, *x.shape[2:])
    flat = jax.vmap(lambda x, index, y: x.at[index].set(y, mode="drop", wrap_negative_indices=False))(
        flat, index, values
    )
    return constrain(flat.reshape(x.shape), "batch")


def fill_from_passes(
    function: Callable[[Pass], tuple[Index, PyTree]], passes: Pass, count: Array | int, shape: tuple[int, ...]
) -> PyTree:
    """Runs the passes in use. Each gives values, and their places in arrays of zeros that begin with `shape`."""
    function = jax.jit(function)  # So that it is traced once, for its shapes and for the loop.

    def run(number: Array, results: PyTree) -> PyTree:
        index, values = function(jax.tree.map(lambda x: x[number], passes))
        return jax.tree.map(lambda x, y: put(x, index, y), results, values)

    _, values = jax.eval_shape(function, jax.tree.map(lambda x: x[0], passes))
    return jax.lax.fori_loop(0, count, run, jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape[2:]), x.dtype), values))

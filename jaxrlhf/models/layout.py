"""How logical rows become a model's input, and which output belongs to which response token."""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrlhf.errors import InputError
from jaxrlhf.ops.masks import length_mask, masked


class Sequences(NamedTuple):
    """Rows of token ids, each padded on the right. What the padding holds does not matter."""

    tokens: Int[Array, "batch time"]
    lengths: Int[Array, " batch"]

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], width: int | None = None) -> "Sequences":
        """Pads `rows` to `width`, by default the longest. One width for all steps means one compilation."""
        lengths = np.array([len(row) for row in rows], np.int32)
        width = width or int(lengths.max())
        if lengths.min() < 1 or lengths.max() > width:
            raise InputError(f"each row needs 1 to {width} tokens, and these have {lengths.min()} to {lengths.max()}")
        tokens = np.zeros((len(rows), width), np.int32)
        tokens[np.arange(width) < lengths[:, None]] = np.concatenate(rows)
        return cls(jnp.asarray(tokens), jnp.asarray(lengths))

    def to_lists(self) -> list[list[int]]:
        return [row[:length].tolist() for row, length in zip(*map(np.asarray, self), strict=True)]


class Inputs(NamedTuple):
    """What a model reads. A row may hold several sequences: tokens see only their own segment."""

    tokens: Int[Array, "batch time"]
    positions: Int[Array, "batch time"]
    segments: Int[Array, "batch time"] | None
    """Zero is padding. A decoder needs none for one sequence in each row."""
    branches: Int[Array, "batch time"] | None = None
    """Within a segment, zero is a shared prompt. Tokens of another number see only the prompt and their own branch."""
    types: Int[Array, "batch time"] | None = None
    """For encoders that tell the two texts of a pair apart."""

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> "Inputs":
        """One sequence in each row."""
        real = length_mask(sequences.lengths, sequences.tokens.shape[1])
        return cls(masked(sequences.tokens, real), masked(jnp.cumsum(real, -1) - 1, real), real.astype(jnp.int32))


def predictor_positions(
    prompt_ends: Int[Array, " batch"], starts: Int[Array, " batch"], width: int
) -> Int[Array, "batch response"]:
    """For each response token, where the token before it lies: at the prompt's end for the first, else in the response.

    This is the only shift in PPO. The output there has seen the prompt and the earlier response, but not the token
    itself, so it is both the token's distribution and its baseline.
    """
    steps = jnp.arange(width)
    return jnp.where(steps == 0, prompt_ends[:, None], starts[:, None] + steps) - 1


def align_to_response(outputs: Array, prompt_lengths: Int[Array, " batch"], response_width: int) -> Array:
    """[batch, time, ...] -> [batch, response, ...], for rows of a prompt and then its response.

    Each response token gets the output one position before it.
    """
    chex.assert_rank(prompt_lengths, 1)
    chex.assert_equal_shape_prefix([outputs, prompt_lengths], 1)
    chex.assert_axis_dimension_gteq(outputs, 1, response_width)
    index = predictor_positions(prompt_lengths, prompt_lengths, response_width)
    return jnp.take_along_axis(outputs, index.reshape(index.shape + (1,) * (outputs.ndim - 2)), 1)


def place(lengths: Sequence[int], width: int) -> np.ndarray:
    """Where each piece starts in flattened rows of `width`: longest first, each in the first row with room."""
    used, starts = np.zeros((2, len(lengths)), int)
    for index in np.argsort(np.negative(lengths), kind="stable").tolist():
        row = np.flatnonzero(used + lengths[index] <= width)[0]
        starts[index] = row * width + used[row]
        used[row] += lengths[index]
    return starts


def pack(sequences: Sequence[Sequence[int]], width: int, row_multiple: int = 1) -> tuple[Inputs, np.ndarray]:
    """On the host: `sequences` in few rows, whose number is a multiple of `row_multiple`, and where each starts."""
    starts = place([len(sequence) for sequence in sequences], width)
    rows = row_multiple * (starts.max() // (row_multiple * width) + 1)
    tokens, positions, segments = np.zeros((3, rows * width), np.int32)
    for start, sequence in zip(starts, sequences, strict=True):
        span = slice(start, start + len(sequence))
        tokens[span], positions[span], segments[span] = sequence, np.arange(len(sequence)), start + 1
    return Inputs._make([*(x.reshape(rows, width) for x in (tokens, positions, segments)), None, None]), starts

"""Prefill and the decode loop."""

import functools
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.attention import KeyValues, Prefix
from jaxrlhf.models.heads import output_table
from jaxrlhf.models.layout import Inputs, Sequences
from jaxrlhf.models.placement import constrain_weights
from jaxrlhf.models.transformer import run_decoder
from jaxrlhf.ops.draw import Draw, draw
from jaxrlhf.ops.head import Bans, HeadInput
from jaxrlhf.ops.masks import is_stop, length_mask, masked
from jaxrlhf.settings import Settings
from jaxrlhf.sharding import DECODING, constrain, map_rows, microbatch_count, on_mesh_of


class SamplingConfig(Settings):
    max_new_tokens: int = pydantic.Field(64, ge=1)
    """The most tokens in a response, its stop token included."""
    min_new_tokens: int = pydantic.Field(0, ge=0)
    """Stop tokens are banned until a response has this many tokens."""
    temperature: float = pydantic.Field(1.0, gt=0)
    """Divides the logits of policy and reference alike."""
    top_k: int | None = pydantic.Field(None, ge=1)
    """Draw from the k likeliest ids only."""
    top_p: float | None = pydantic.Field(None, gt=0, le=1)
    """Draw from the fewest ids that hold this much probability: at most `top_k` of them, or else 1,024."""

    @pydantic.field_validator("top_p")
    @classmethod
    def _everything_is_no_cut(cls, top_p: float | None) -> float | None:
        return None if top_p == 1 else top_p

    @pydantic.model_validator(mode="after")
    def _lengths_in_order(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens {self.min_new_tokens} is above max_new_tokens {self.max_new_tokens}")
        return self

    def bans(self, architecture: Architecture) -> Bans:
        padding = range(architecture.vocab_size, architecture.table_size)
        return Bans((*architecture.unused_ids, *padding), architecture.stop_ids, self.min_new_tokens)


class Samples(NamedTuple):
    """Tokens and log-probs are zero past each response's length."""

    responses: Sequences
    finished: Bool[Array, " batch"]
    """Whether the response ends with a stop token, and was not cut off."""
    logprobs: Float[Array, "batch response"]
    kept_ids: Int[Array, "batch response kept"] | None
    hidden: Float[Array, "batch response embed"]
    """The final hidden state that each token was drawn from."""


class _Loop(NamedTuple):
    step: Int[Array, ""]
    token: Int[Array, " batch"]
    """The next input: the prompt's last token, and after that the last one drawn."""
    lengths: Int[Array, " batch"]
    finished: Bool[Array, " batch"]
    cache: list[KeyValues]
    latest: list[KeyValues]
    """Of the last input. They enter the cache before it is next read: written after a read, it would be copied."""
    records: tuple[Draw, Array]


def check_context(prompt_width: int, response_width: int, architecture: Architecture) -> None:
    if prompt_width + response_width > architecture.context:
        raise InputError(
            f"{prompt_width} prompt tokens and {response_width} new tokens exceed the model's context of "
            f"{architecture.context}"
        )


@functools.partial(jax.jit, static_argnames=("architecture", "config", "samples_per_prompt", "prefill_tokens"))
def sample(
    params: PyTree,
    prompts: Sequences,
    key: PRNGKeyArray,
    architecture: Architecture,
    config: SamplingConfig,
    *,
    samples_per_prompt: int = 1,
    prefill_tokens: int = 4096,
) -> Samples:
    """Draws responses, token t from softmax(logits(prompt, tokens before t) / temperature) after bans and cuts.

    One compiled loop, which ends when every row has drawn a stop token or at `max_new_tokens`. The samples of a
    prompt are consecutive rows and share its keys and values. A row's randomness depends on `key` and its index alone.
    Prompts are read `prefill_tokens` per device at a time.
    """
    chex.assert_rank([prompts.tokens, prompts.lengths], [2, 1])
    chex.assert_equal_shape_prefix(list(prompts), 1)
    check_context(prompts.tokens.shape[1], config.max_new_tokens, architecture)
    with on_mesh_of(params):
        params = constrain_weights(params, DECODING)
        prefixes = _prefill(params, prompts, architecture, prefill_tokens)
        rows = constrain(jax.tree.map(lambda x: jnp.repeat(x, samples_per_prompt, 0), prompts), "batch")
        return _decode(params, prefixes, rows, key, architecture, config)


def _prefill(params: PyTree, prompts: Sequences, architecture: Architecture, budget: int) -> list[Prefix]:
    """Each layer's keys and values of the prompts. Their last tokens are left to the loop, as its first input."""
    inputs = Inputs.from_sequences(Sequences(prompts.tokens, prompts.lengths - 1))

    def read(part: Inputs) -> list[KeyValues]:
        return run_decoder(params, architecture, part)[1]

    layers = map_rows(
        read, inputs._replace(segments=None), microbatch_count(len(inputs.tokens), inputs.tokens.shape[1], budget)
    )
    real = length_mask(prompts.lengths - 1, inputs.tokens.shape[1])
    return [Prefix(constrain(layer, "batch", "heads"), real, inputs.positions) for layer in layers]


def _decode(
    params: PyTree,
    prefixes: list[Prefix],
    prompts: Sequences,
    key: PRNGKeyArray,
    architecture: Architecture,
    config: SamplingConfig,
) -> Samples:
    batch, width, table = len(prompts.lengths), config.max_new_tokens, output_table(params)
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch))
    positions = prompts.lengths[:, None] - 1 + jnp.arange(width)

    def draw_rows(step: Array, hidden: Array) -> tuple[Draw, Array]:
        logits = constrain(
            HeadInput(hidden, table, architecture.logit_softcap).logits(config.temperature), "batch", "vocab"
        )
        allowed = config.bans(architecture).allowed(step, len(table))
        keys = jax.vmap(jax.random.fold_in, (0, None))(row_keys, step)
        return jax.vmap(lambda key, row: draw(key, row, allowed, config.top_k, config.top_p))(keys, logits), hidden

    def advance(loop: _Loop) -> _Loop:
        inputs = Inputs(loop.token[:, None], positions[:, loop.step, None], None)
        cache = constrain(_write(loop.cache, loop.latest, jnp.maximum(loop.step - 1, 0), axis=2), "batch", "heads")
        filled = length_mask(jnp.full(batch, loop.step), width)
        seen = [(prompt, Prefix(cached, filled, positions)) for prompt, cached in zip(prefixes, cache, strict=True)]
        hidden, new = run_decoder(params, architecture, inputs, seen)
        drawn, _ = record = draw_rows(loop.step, hidden[:, 0])
        return _Loop(
            step=loop.step + 1,
            token=drawn.token,
            lengths=loop.lengths + ~loop.finished,
            finished=loop.finished | is_stop(drawn.token, architecture.stop_ids),
            cache=cache,
            latest=new,
            records=constrain(_write(loop.records, record, loop.step, axis=1), "batch"),
        )

    empty = jnp.zeros((batch, architecture.kv_heads, width, architecture.head_size), table.dtype)
    record = jax.eval_shape(draw_rows, 0, jnp.zeros((batch, architecture.hidden_size), table.dtype))
    start = _Loop(
        step=jnp.int32(0),
        token=jnp.take_along_axis(prompts.tokens, prompts.lengths[:, None] - 1, 1)[:, 0].astype(jnp.int32),
        lengths=jnp.zeros(batch, jnp.int32),
        finished=jnp.zeros(batch, bool),
        cache=[KeyValues(empty, empty)] * architecture.layers,
        latest=[KeyValues(empty[:, :, :1], empty[:, :, :1])] * architecture.layers,
        records=jax.tree.map(lambda x: jnp.zeros((batch, width, *x.shape[1:]), x.dtype), record),
    )
    end = jax.lax.while_loop(lambda loop: (loop.step < width) & ~loop.finished.all(), advance, start)
    (drawn, hidden), real = end.records, length_mask(end.lengths, width)
    responses = Sequences(masked(drawn.token, real), end.lengths)
    return Samples(responses, end.finished, masked(drawn.logprob, real), drawn.kept_ids, hidden)


def _write(buffers: PyTree, entries: PyTree, index: Array, axis: int) -> PyTree:
    return jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, index, axis), buffers, entries)

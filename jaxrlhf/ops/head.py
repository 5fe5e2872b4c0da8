"""The output head: from hidden states to each token's log-prob, entropy and KL, a few positions at a time."""

import dataclasses
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrlhf.ops.chunks import map_chunks
from jaxrlhf.ops.kl import exact_kl
from jaxrlhf.ops.logprobs import entropy, masked_log_softmax
from jaxrlhf.ops.masks import is_stop
from jaxrlhf.ops.product import product


class HeadInput(NamedTuple):
    hidden: Float[Array, "*shape embed"]
    table: Float[Array, "vocab embed"]
    softcap: float | None = None

    def logits(self, temperature: float = 1.0) -> Float[Array, "*shape vocab"]:
        """hidden . table, bounded by any softcap, over the temperature; in float32."""
        logits = product(self.hidden, self.table.T, jnp.float32)
        return (logits if self.softcap is None else self.softcap * jnp.tanh(logits / self.softcap)) / temperature


@dataclasses.dataclass(frozen=True)
class Bans:
    """The ids that cannot be drawn. They are the same for policy and reference, in sampling and in training."""

    always: tuple[int, ...] = ()
    stop_ids: tuple[int, ...] = ()
    min_new_tokens: int = 0

    def allowed(self, steps: Int[Array, "*shape"], vocab: int) -> Bool[Array, "*shape vocab"]:
        """The ids that may follow `steps` response tokens."""
        return self._usable(vocab) & ~self._too_early(jnp.arange(vocab), jnp.asarray(steps)[..., None])

    def permits(self, tokens: Int[Array, "*shape"], steps: Int[Array, "*#shape"], vocab: int) -> Bool[Array, "*shape"]:
        """Whether each of `tokens` may follow `steps` response tokens."""
        usable = self._usable(vocab).at[tokens].get(mode="fill", fill_value=False, wrap_negative_indices=False)
        return usable & ~self._too_early(tokens, steps)

    def _usable(self, vocab: int) -> Bool[Array, " vocab"]:
        return jnp.asarray(np.isin(np.arange(vocab), self.always, invert=True))

    def _too_early(self, tokens: Array, steps: Array) -> Array:
        return (steps < self.min_new_tokens) & is_stop(tokens, self.stop_ids)


class TokenStatistics(NamedTuple):
    logprobs: Float[Array, "batch response"]
    entropy: Float[Array, "batch response"]
    ref_logprobs: Float[Array, "batch response"] | None
    kl: Float[Array, "batch response"] | None
    """The exact KL(policy || reference) over the vocabulary."""


def token_statistics(
    policy: HeadInput,
    tokens: Int[Array, "batch response"],
    *,
    reference: HeadInput | None = None,
    temperature: float = 1.0,
    bans: Bans = Bans(),
    steps: Int[Array, "batch response"] | None = None,
    kept_ids: Int[Array, "batch response kept"] | None = None,
    chunk: int,
    used: Int[Array, ""] | None = None,
) -> TokenStatistics:
    """The statistics of `tokens`, where `hidden[b, t]` is the state that predicts `tokens[b, t]`.

    Temperature and bans apply to both models. `kept_ids` renormalise the policy alone: a reference cut to the same
    ids would hide the mass that the policy has moved. Logits exist for at most `chunk` positions of the batch at a
    time, in the backward pass too. `steps` are the tokens' places in their responses, by default their columns. Chunks
    past the first `used` columns are skipped.

    A token that is banned, or is not among its `kept_ids`, has log-prob -inf.
    """
    chex.assert_rank(tokens, 2)
    for head in filter(None, (policy, reference)):
        chex.assert_shape(head.hidden, (*tokens.shape, head.table.shape[1]))
    vocab, softcap = len(policy.table), policy.softcap

    def of_chunk(table: Array, hidden: Array, ref_table: Array | None, extras: tuple[Any, ...]) -> TokenStatistics:
        ref_hidden, tokens, steps, kept = extras
        allowed = bans.allowed(steps, vocab)
        logits = HeadInput(hidden, table, softcap).logits(temperature)
        possible = bans.permits(tokens, steps, vocab)
        if kept is None:
            logprobs, ids = masked_log_softmax(logits, allowed), jnp.arange(vocab)
        else:
            logprobs, ids = masked_log_softmax(_columns(logits, kept), kept >= 0), kept
            possible &= (kept == tokens[..., None]).any(-1)

        def of_token(distribution: Array) -> Array:
            # A select, since a gather's gradient is a scatter into an array the size of the logits.
            return jnp.where(possible, jnp.where(ids == tokens[..., None], distribution, 0.0).sum(-1), -jnp.inf)

        if ref_table is None:
            return TokenStatistics(of_token(logprobs), entropy(logprobs), None, None)
        ref_logprobs = masked_log_softmax(HeadInput(ref_hidden, ref_table, softcap).logits(temperature), allowed)
        if kept is not None:
            ref_logprobs = _columns(ref_logprobs, kept)
        kl = exact_kl(logprobs, ref_logprobs)
        return TokenStatistics(of_token(logprobs), entropy(logprobs), of_token(ref_logprobs), kl)

    # Chunks are cut along time, which no mesh shards.
    batch, length = tokens.shape
    count = math.ceil(length / chunk)
    width = math.ceil(length / count)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, count * width - length), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), count, width, *x.shape[2:]).swapaxes(0, 1)

    ref_hidden, ref_table = reference[:2] if reference else (None, None)
    extras = jax.tree.map(split, (ref_hidden, tokens, jnp.arange(length)[None] if steps is None else steps, kept_ids))
    needed = jnp.asarray(count if used is None else -(-used // width))
    chunks = map_chunks(of_chunk, jnp.asarray(policy.table), split(policy.hidden), ref_table, extras, needed)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, -1)[:, :length], chunks)


def _columns(x: Array, ids: Array) -> Array:
    return jnp.where(ids >= 0, jnp.take_along_axis(x, ids, -1, mode="clip"), 0.0)

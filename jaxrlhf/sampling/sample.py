"""`sample`: reading the prompts, then decoding."""

import functools

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.limits import MAX_BATCH, MAX_STEP_TOKENS
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.attention import KeyValues, Prefix
from jaxrlhf.models.layout import Sequences
from jaxrlhf.models.packing import Pass, fill_from_passes, pack_passes, pass_shape
from jaxrlhf.models.placement import constrain_weights
from jaxrlhf.models.transformer import run_decoder
from jaxrlhf.ops.masks import length_mask
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.sampling.decode import Samples, decode
from jaxrlhf.sharding import DECODING, constrain, on_mesh_of


def check_context(prompt_width: int, response_width: int, architecture: Architecture) -> None:
    if prompt_width + response_width > architecture.context:
        raise InputError(
            f"{prompt_width} prompt tokens and {response_width} new tokens exceed the model's context of "
            f"{architecture.context}"
        )


def check_step_size(responses: int, tokens_each: int) -> None:
    if responses > MAX_BATCH or responses * tokens_each > MAX_STEP_TOKENS:
        raise InputError(
            f"{responses:,} responses of up to {tokens_each:,} tokens with their prompts are too many at once: the "
            f"limits are {MAX_BATCH:,} responses and {MAX_STEP_TOKENS:,} tokens"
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

    Compiled whole, it ends when every row has drawn a stop token or at `max_new_tokens`. The samples of a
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
        return constrain(decode(params, prefixes, rows, key, architecture, config), "batch")


def _prefill(params: PyTree, prompts: Sequences, architecture: Architecture, budget: int) -> list[Prefix]:
    """Each layer's keys and values of the prompts. Their last tokens are left to the loop, as its first input."""
    (batch, width), earlier = prompts.tokens.shape, Sequences(prompts.tokens, prompts.lengths - 1)
    shape = pass_shape(architecture, batch, width, 0, 1, budget)

    def read(part: Pass) -> tuple[Array, list[KeyValues]]:
        layers = run_decoder(params, architecture, part.inputs)[1]
        return part.origins, jax.tree.map(
            lambda x: x.swapaxes(1, 2).reshape(*part.origins.shape, -1, x.shape[-1]), layers
        )

    nothing = Sequences(prompts.tokens[:, :0], 0 * prompts.lengths)
    layers = fill_from_passes(read, *pack_passes(earlier, nothing, earlier.lengths > 0, shape), (batch, width))
    layers = constrain(jax.tree.map(lambda x: x.swapaxes(1, 2), layers), "batch", "heads")
    positions = jnp.broadcast_to(jnp.arange(width), (batch, width))
    return [Prefix(layer, length_mask(earlier.lengths, width), positions) for layer in layers]

"""Responses, with all that the update needs to know about the policy that wrote them."""

import functools

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrlhf.display import summarize
from jaxrlhf.errors import InputError
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import head_input
from jaxrlhf.models.layout import Sequences
from jaxrlhf.models.lora import adapt
from jaxrlhf.models.packing import Pass, fill_from_passes, take
from jaxrlhf.models.placement import cast_weights
from jaxrlhf.ops.masks import is_stop, last_true, length_mask, masked
from jaxrlhf.ppo.config import PPOConfig
from jaxrlhf.ppo.critic import critic_states, head_outputs, values_from
from jaxrlhf.ppo.forward import (
    compute_weights,
    pack_responses,
    response_states,
    response_statistics,
)
from jaxrlhf.ppo.state import PPOState
from jaxrlhf.sampling.decode import Samples
from jaxrlhf.sampling.sample import check_context, sample
from jaxrlhf.sharding import DECODING, constrain, on_mesh_of


class Rollout(struct.PyTreeNode):
    """One row for each response. The per-token numbers are zero off the mask."""

    prompts: Sequences
    responses: Sequences
    """The ids as sampled. Their lengths decide what is attended to."""
    finished: Bool[Array, " batch"]
    """Whether the response ends with a stop token."""
    mask: Bool[Array, "batch response"]
    """The tokens that the policy wrote, the stop token included. These are trained on."""
    logprobs: Float[Array, "batch response"]
    ref_logprobs: Float[Array, "batch response"]
    values: Float[Array, "batch response"]
    entropy: Float[Array, "batch response"]
    kl: Float[Array, "batch response"]
    """The exact KL(policy || reference) over the vocabulary, at each token."""
    kept_ids: Int[Array, "batch response kept"] | None
    """The ids that top-k and top-p kept, then -1s."""
    ref_hidden: Float[Array, "batch response embed"] | None
    """The reference's hidden states, kept only for an exact KL in the loss."""

    __repr__ = summarize


@functools.partial(jax.jit, static_argnames=("architecture", "config"))
def rollout(state: PPOState, prompts: Sequences, architecture: Architecture, config: PPOConfig) -> Rollout:
    """Samples `batch.samples_per_prompt` responses to each prompt, in consecutive rows, with this step's key."""
    return evaluate_samples(state, prompts, draw_samples(state, prompts, architecture, config), architecture, config)


@functools.partial(jax.jit, static_argnames=("architecture", "config"))
def draw_samples(state: PPOState, prompts: Sequences, architecture: Architecture, config: PPOConfig) -> Samples:
    """The first half of `rollout`. A host can score these while the devices run the second."""
    with on_mesh_of(state):
        return sample(
            cast_weights(adapt(state.reference, state.policy, config.lora), config.dtype, DECODING),
            prompts,
            state.step_keys()[0],
            architecture,
            config.sampling,
            samples_per_prompt=config.batch.samples_per_prompt,
            prefill_tokens=config.microbatch_tokens,
        )


@functools.partial(jax.jit, static_argnames=("architecture", "config"))
def evaluate_samples(
    state: PPOState, prompts: Sequences, samples: Samples, architecture: Architecture, config: PPOConfig
) -> Rollout:
    """The second half of `rollout`: the reference's and the critic's view."""
    with on_mesh_of(state):
        prompts = jax.tree.map(lambda x: jnp.repeat(x, config.batch.samples_per_prompt, 0), prompts)
        rows = (
            prompts,
            samples.responses,
            length_mask(samples.responses.lengths, samples.logprobs.shape[1]),
            samples.kept_ids,
        )
        if config.compute.recompute_logprobs:
            return _evaluate(state, *rows, None, architecture, config)
        # The sampler's hidden states stand in for a second pass of the policy.
        return _evaluate(state, *rows, samples.hidden, architecture, config).replace(logprobs=samples.logprobs)


def rollout_from_tokens(
    state: PPOState,
    prompts: Sequences,
    responses: Sequences,
    architecture: Architecture,
    config: PPOConfig,
    *,
    mask: Bool[Array, "batch response"] | None = None,
    kept_ids: Int[Array, "batch response kept"] | None = None,
) -> Rollout:
    """The rollout of responses that were sampled elsewhere, from `state.policy` with `config.sampling`.

    There is one prompt for each response. `mask` is false on tokens that the policy did not write, such as a tool's
    output: they are attended to, but not trained on.

    A token on the mask that `config.sampling` could not have drawn is an error. Inside `jax.jit`, where none can be
    raised, its log-prob is -inf, and the update skips the batch.
    """
    chex.assert_equal_shape_prefix([*prompts, *responses], 1)
    check_context(prompts.tokens.shape[1], responses.tokens.shape[1], architecture)
    if (config.sampling.top_k or config.sampling.top_p) and kept_ids is None:
        raise InputError("with sampling.top_k or top_p, a token's log-prob needs the `kept_ids` that it was drawn from")
    given = _evaluate_given(state, prompts, responses, mask, kept_ids, architecture, config)
    impossible = jnp.isneginf(given.logprobs)
    if not isinstance(impossible, jax.core.Tracer) and impossible.any():
        row, place = divmod(int(impossible.argmax()), impossible.shape[1])
        raise InputError(
            f"token {place} of response {row} could not have been drawn: it is a stop token before min_new_tokens, an "
            "id that the tokenizer lacks, or not among its `kept_ids`. If the policy did not write it, mask it"
        )
    return given


@functools.partial(jax.jit, static_argnames=("architecture", "config"))
def _evaluate_given(
    state: PPOState,
    prompts: Sequences,
    responses: Sequences,
    mask: Array | None,
    kept_ids: Array | None,
    architecture: Architecture,
    config: PPOConfig,
) -> Rollout:
    real = length_mask(responses.lengths, responses.tokens.shape[1])
    mask = real if mask is None else masked(mask.astype(bool), real)
    with on_mesh_of(state):
        return _evaluate(state, prompts, responses, mask, kept_ids, None, architecture, config)


def _evaluate(
    state: PPOState,
    prompts: Sequences,
    responses: Sequences,
    mask: Array,
    kept_ids: Array | None,
    known_hidden: Array | None,
    architecture: Architecture,
    config: PPOConfig,
) -> Rollout:
    weights = compute_weights(state, config)
    policy, reference = adapt(state.reference, weights["policy"], config.lora), state.reference

    def evaluate(part: Pass) -> tuple[Array, dict[str, PyTree]]:
        hidden = (
            response_states(policy, part, architecture, config)
            if known_hidden is None
            else take(known_hidden, part.sources)
        )
        ref_hidden = response_states(reference, part, architecture, config)
        heads = head_input(policy, hidden, architecture), head_input(reference, ref_hidden, architecture)
        critic_hidden = critic_states(weights["critic"], state, hidden, part, architecture, config)
        return part.sources, {
            **response_statistics(*heads, part, responses.tokens, kept_ids, architecture, config)._asdict(),
            "values": head_outputs(weights["critic"], critic_hidden),
            "ref_hidden": ref_hidden if config.kl_estimator == "exact" else None,
        }

    found = fill_from_passes(evaluate, *pack_responses(prompts, responses, mask, architecture, config), mask.shape)
    found["values"] = values_from(found["values"], mask, config)
    ref_hidden = found.pop("ref_hidden")
    last = last_true(length_mask(responses.lengths, mask.shape[1]))
    finished = (last & is_stop(responses.tokens, architecture.stop_ids)).any(-1)
    found = {name: masked(x, mask) for name, x in found.items()}
    return constrain(
        Rollout(prompts, responses, finished, mask, kept_ids=kept_ids, ref_hidden=ref_hidden, **found), "batch"
    )

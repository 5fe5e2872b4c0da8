"""Learning from given text as pure functions: next tokens, or which of two texts is better."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Int, PyTree

from jaxrlhf.display import summarize
from jaxrlhf.learning.accumulate import Metrics, sum_over_passes
from jaxrlhf.learning.config import LearningConfig
from jaxrlhf.learning.optimizer import apply_if, at_update, judge, make_optimizer
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import Classifier, head_input
from jaxrlhf.models.layout import Inputs, place
from jaxrlhf.models.lora import adapt, init_adapters
from jaxrlhf.models.packing import put, take
from jaxrlhf.models.placement import cast_weights, constrain_weights
from jaxrlhf.models.transformer import run_decoder
from jaxrlhf.ops.head import token_statistics
from jaxrlhf.ops.losses import pairwise_loss
from jaxrlhf.ops.masks import masked
from jaxrlhf.sampling.config import SamplingConfig
from jaxrlhf.sharding import constrain, on_mesh_of, shard_count


class Example(NamedTuple):
    """One or two texts that stay together in a row, with a target at some of their positions."""

    tokens: np.ndarray
    positions: np.ndarray
    """Each text's start again at zero."""
    targets: np.ndarray
    """A next token; or how far ahead the rejected text is scored, at the place where the chosen one is. Else -1."""

    @classmethod
    def next_tokens(cls, ids: Sequence[int], trained: Sequence[bool]) -> "Example":
        """Each trained token is the target of the position before it."""
        tokens = np.array(ids, np.int32)
        targets = np.where(np.array(trained[1:], bool), tokens[1:], np.int32(-1))
        return cls(tokens[:-1], np.arange(len(ids) - 1, dtype=np.int32), targets)

    @classmethod
    def pair(cls, chosen: Sequence[int], rejected: Sequence[int], chosen_at: int, rejected_at: int) -> "Example":
        targets = np.full(len(chosen) + len(rejected), -1, np.int32)
        targets[chosen_at] = len(chosen) - chosen_at + rejected_at
        positions = np.concatenate([np.arange(len(side), dtype=np.int32) for side in (chosen, rejected)])
        return cls(np.array([*chosen, *rejected], np.int32), positions, targets)


class Packed(NamedTuple):
    """Examples in passes of one shape, [passes, rows, time], of which the first `passes` are in use."""

    inputs: Inputs
    targets: Int[Array, "passes rows time"]
    passes: Int[Array, ""]


def pack_examples(examples: Sequence[Example], width: int, rows_per_pass: int, most: int) -> Packed:
    """On the host. The arrays have room for `most` examples, so their shapes never change."""
    passes = math.ceil(most / rows_per_pass)
    tokens, positions, segments, targets = np.zeros((4, passes * rows_per_pass * width), np.int32)
    starts = place([len(example.tokens) for example in examples], width)
    targets -= 1
    for start, example in zip(starts, examples, strict=True):
        span = slice(start, start + len(example.tokens))
        tokens[span], positions[span], targets[span] = example
        segments[span] = np.arange(span.start, span.stop) - example.positions + 1
    *inputs, shaped = (
        jnp.asarray(x.reshape(passes, rows_per_pass, width)) for x in (tokens, positions, segments, targets)
    )
    return Packed(Inputs(*inputs), shaped, jnp.asarray(np.int32(starts.max() // (rows_per_pass * width) + 1)))


class SupervisedState(struct.PyTreeNode):
    trained: PyTree
    """In float32. With LoRA, the adapters and any score head."""
    reference: PyTree
    """With LoRA, the frozen base."""
    opt_state: optax.OptState
    skipped_in_a_row: Int[Array, ""]

    __repr__ = summarize


def new_supervised_state(
    params: PyTree, architecture: Architecture, config: LearningConfig, seed: int
) -> SupervisedState:
    """To be jitted. A classifier's `params` that lack a score head get one of zeros, so scores start centred."""
    if architecture.labels and "score" not in params:
        params = {"trunk": params["trunk"], "score": {"kernel": jnp.zeros((architecture.hidden_size, 1))}}
    trained, reference = params, None
    if config.lora:
        head = {"score": params["score"]} if architecture.labels else {}
        trained, reference = (
            init_adapters(params, config.lora, jax.random.key(seed)) | head,
            optax.tree.cast(params, config.dtype),
        )
    trained = optax.tree.cast(trained, jnp.float32)
    return SupervisedState(trained, reference, make_optimizer(config.optimizer).init(trained), jnp.int32(0))


def next_token_terms(
    params: PyTree, inputs: Inputs, targets: Array, architecture: Architecture, config: LearningConfig
) -> Metrics:
    """-log p(target), over the ids that the tokenizer has."""
    hidden, _ = run_decoder(params, architecture, inputs, remat=config.remat)
    # Only positions with a target need the head, so each shard's are moved to the front.
    flat = targets.reshape(math.gcd(len(targets), shard_count("batch")), -1)
    order, used = jnp.argsort(flat < 0, stable=True), (flat >= 0).sum(-1).max()
    head, bans = head_input(params, take(hidden, order), architecture), SamplingConfig().bans(architecture)
    logprobs = token_statistics(head, take(targets, order), bans=bans, chunk=config.logit_tokens, used=used).logprobs
    return {"loss/total": put(jnp.zeros(targets.shape), order, -logprobs)}


def pair_terms(
    params: PyTree, inputs: Inputs, targets: Array, architecture: Architecture, config: LearningConfig, centering: float
) -> Metrics:
    chosen = jnp.asarray(Classifier(architecture, config.remat).apply({"params": params}, inputs))[..., 0]
    rejected = jnp.take_along_axis(chosen, jnp.arange(targets.shape[1]) + jnp.maximum(targets, 0), 1)
    return {
        "loss/total": pairwise_loss(chosen, rejected, centering),
        "accuracy": (jnp.sign(chosen - rejected) + 1) / 2,
        "score/margin": chosen - rejected,
        "score/mean": (chosen + rejected) / 2,
    }


def packed_means(
    weights: PyTree,
    reference: PyTree,
    batch: Packed,
    architecture: Architecture,
    config: LearningConfig,
    centering: float = 0.0,
    *,
    gradients: bool = True,
) -> tuple[PyTree, Metrics]:
    """The gradient of the loss's mean over all targets of the batch, and the means of all terms."""
    terms = functools.partial(pair_terms, centering=centering) if architecture.labels else next_token_terms
    total = jnp.maximum((batch.targets >= 0).sum(), 1)

    def shares(weights: PyTree, part: tuple[Inputs, Array]) -> tuple[Array, Metrics]:
        inputs, targets = constrain(part, "batch")
        values = terms(adapt(reference, weights, config.lora), inputs, targets, architecture, config)
        sums = {name: masked(x, targets >= 0).sum() / total for name, x in values.items()}
        return sums["loss/total"], sums

    def of_pass(part: tuple[Inputs, Array]) -> tuple[PyTree, Metrics]:
        return jax.grad(shares, has_aux=True)(weights, part) if gradients else (None, shares(weights, part)[1])

    return sum_over_passes(of_pass, (batch.inputs, batch.targets), batch.passes)


@functools.partial(jax.jit, static_argnames=("architecture", "config", "centering"), donate_argnums=0)
def supervised_step(
    state: SupervisedState,
    batch: Packed,
    done: int,
    architecture: Architecture,
    config: LearningConfig,
    centering: float = 0.0,
) -> tuple[SupervisedState, Metrics]:
    """The update after `done` steps, on pairs for a classifier and on next tokens otherwise. It donates `state`."""
    with on_mesh_of(state):
        weights = cast_weights(state.trained, config.dtype)
        grads, metrics = packed_means(weights, state.reference, batch, architecture, config, centering)
        sound, skipped, judged = judge(grads, (batch.targets >= 0).any(), state.skipped_in_a_row)
        opt_state = at_update(state.opt_state, done)
        trained, opt_state = apply_if(sound, make_optimizer(config.optimizer), grads, state.trained, opt_state)
        metrics |= judged | {"optimizer/learning_rate": opt_state.hyperparams["learning_rate"]}
        return constrain_weights(SupervisedState(trained, state.reference, opt_state, skipped)), constrain(metrics)


@functools.partial(jax.jit, static_argnames=("architecture", "config", "centering"))
def supervised_metrics(
    state: SupervisedState, batch: Packed, architecture: Architecture, config: LearningConfig, centering: float = 0.0
) -> Metrics:
    with on_mesh_of(state):
        weights = cast_weights(state.trained, config.dtype)
        return constrain(
            packed_means(weights, state.reference, batch, architecture, config, centering, gradients=False)[1]
        )

"""Packing and shared prompts are layouts of the input: they change no output and no gradient."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrlhf import Classifier, InputError, Inputs, LanguageModel, Sequences
from jaxrlhf.models.attention import Prefix
from jaxrlhf.models.layout import align_to_response, pack
from jaxrlhf.models.packing import PassShape, fill_from_passes, pack_passes, take
from jaxrlhf.models.transformer import Decoder
from tests import tiny

WINDOWED = dataclasses.replace(tiny.LLAMA, pattern=(dataclasses.replace(tiny.LLAMA.pattern[0], window=3),))
ENCODER = dataclasses.replace(tiny.GPT2, causal=False, labels=("a", "b"))


@pytest.mark.parametrize("model", [LanguageModel(tiny.GPT2), LanguageModel(tiny.LLAMA), Classifier(ENCODER)])
def test_packed_sequences_give_what_they_give_in_rows_of_their_own(model):
    apply, variables = jax.jit(model.apply), {"params": tiny.params(model.architecture)}
    inputs, starts = pack(tiny.PROMPTS, width=8, row_multiple=2)
    assert inputs.tokens.shape == (4, 8)
    packed, apart = np.concatenate(apply(variables, inputs)), apply(variables, Inputs.from_sequences(tiny.prompts()))
    for row, (start, prompt) in enumerate(zip(starts, tiny.PROMPTS, strict=True)):
        assert_allclose(packed[start : start + len(prompt)], apart[row, : len(prompt)], atol=1e-5)


@pytest.mark.parametrize("architecture", [tiny.GPT2, WINDOWED])
def test_siblings_share_a_prefix_differentiably(architecture):
    decoder, prompts = Decoder(architecture), Sequences.from_lists([[5, 6, 7], [8]])
    tails = np.random.default_rng(0).integers(tiny.VOCAB, size=(4, 2))
    starts = np.repeat(prompts.lengths, 2)[:, None]

    def shared(params):
        inputs = Inputs.from_sequences(prompts)
        prefixes = [
            [Prefix(layer, inputs.segments > 0, inputs.positions)]
            for layer in decoder.apply({"params": params}, inputs)[1]
        ]
        hidden, _ = decoder.apply({"params": params}, Inputs(tails, starts + np.arange(2), np.ones((4, 2))), prefixes)
        return jnp.sin(hidden).sum()

    def whole(params):
        rows = [prompt + tails[2 * i + j].tolist() for i, prompt in enumerate([[5, 6, 7], [8]]) for j in range(2)]
        hidden, _ = decoder.apply({"params": params}, Inputs.from_sequences(Sequences.from_lists(rows)))
        return jnp.sin(hidden[np.arange(4)[:, None], starts + np.arange(2)]).sum()

    params = tiny.params(architecture)["trunk"]
    chex.assert_trees_all_close(*(jax.jit(jax.value_and_grad(f))(params) for f in (shared, whole)), atol=1e-4)


def test_masks_come_from_lengths_when_pad_is_eos():
    prompts, responses = (
        Sequences(jnp.array([[5, 2, 6, 2]]), jnp.array([3])),
        Sequences(jnp.array([[7, 2, 2, 2]]), jnp.array([2])),
    )
    passes, _ = pack_passes(prompts, responses, jnp.array([True]), PassShape(1, 1, 8, shared=False))
    assert passes.inputs.tokens[0, 0, :5].tolist() == [5, 2, 6, 7, 2]
    assert passes.inputs.positions[0, 0, :5].tolist() == [0, 1, 2, 3, 4]
    assert passes.inputs.segments[0, 0].tolist() == [1] * 5 + [0] * 3
    assert (passes.sources[0, 0, :3].tolist(), passes.predictors[0, 0, :2].tolist()) == ([0, 1, -1], [2, 3])


@pytest.mark.parametrize(
    ("shape", "most"), [(PassShape(1, 2, 17, shared=True), 3), (PassShape(2, 3, 11, shared=False), 2)]
)
def test_packed_passes_give_each_response_token_the_state_of_a_plain_pass(shape, most):
    params, generator = tiny.params(WINDOWED)["trunk"], np.random.default_rng(0)

    @jax.jit
    def both_ways(prompts, responses, needed, whole):
        def states(part):
            return part.sources, take(Decoder(WINDOWED).apply({"params": params}, part.inputs)[0], part.predictors)

        passes, count = pack_passes(prompts, responses, needed, shape)
        plain = align_to_response(
            Decoder(WINDOWED).apply({"params": params}, Inputs.from_sequences(whole))[0], prompts.lengths, 6
        )
        return fill_from_passes(states, passes, count, (12, 6)), plain, count

    counts = []
    for _ in range(20):
        # Prompts are drawn from two ids, so that some differ only in their length or in one token.
        prompts = [row for _ in range(3) for row in [generator.integers(2, size=generator.integers(1, 6)).tolist()] * 4]
        responses = [generator.integers(tiny.VOCAB, size=generator.integers(1, 7)).tolist() for _ in prompts]
        needed, lengths = generator.random(12) < 0.9, np.array([len(row) for row in responses])
        whole = Sequences.from_lists([a + b for a, b in zip(prompts, responses, strict=True)], 11)
        packed, plain, count = both_ways(
            Sequences.from_lists(prompts, 5), Sequences.from_lists(responses, 6), needed, whole
        )
        assert_allclose(packed, plain * ((np.arange(6) < lengths[:, None]) & needed[:, None])[..., None], atol=1e-4)
        counts.append(count)
    assert min(counts) < max(counts) <= most


@pytest.mark.parametrize("rows", [[[1], []], [[1, 2, 3]]])
def test_empty_and_overlong_rows_are_refused(rows):
    with pytest.raises(InputError, match="1 to 2 tokens"):
        Sequences.from_lists(rows, width=2)

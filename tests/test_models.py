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
from jaxrlhf.models.layout import join, pack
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
    inputs = join(
        Sequences(jnp.array([[5, 2, 6, 2]]), jnp.array([3])), Sequences(jnp.array([[7, 2, 2, 2]]), jnp.array([2]))
    )
    assert inputs.tokens[0, :4].tolist() == [5, 2, 6, 7]
    assert inputs.positions[0, :4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("rows", [[[1], []], [[1, 2, 3]]])
def test_empty_and_overlong_rows_are_refused(rows):
    with pytest.raises(InputError, match="1 to 2 tokens"):
        Sequences.from_lists(rows, width=2)

import dataclasses

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf import Inputs, SamplingConfig, Sequences
from tests import tiny

pytestmark = pytest.mark.newest

KEY = jax.random.key(0)
ARCHITECTURE = dataclasses.replace(tiny.GPT2, stop_ids=(2, 9), unused_ids=(20, 21))


def draw(config, key=KEY, architecture=ARCHITECTURE, **options):
    return jaxrlhf.sample(tiny.params(architecture), tiny.prompts(), key, architecture, config, **options)


class SampleTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_logprobs_are_those_of_a_plain_pass(self):
        config = SamplingConfig(max_new_tokens=4, min_new_tokens=2, temperature=0.7)
        function = jaxrlhf.sample.__wrapped__
        sample = self.variant(lambda params, key: function(params, tiny.prompts(), key, ARCHITECTURE, config))
        samples = sample(jax.device_put(tiny.params(ARCHITECTURE)), KEY)
        responses = samples.responses.to_lists()
        rows = Sequences.from_lists([a + b for a, b in zip(tiny.PROMPTS, responses, strict=True)])
        model = jaxrlhf.LanguageModel(ARCHITECTURE)
        logits = np.array(jax.jit(model.apply)({"params": tiny.params(ARCHITECTURE)}, Inputs.from_sequences(rows)))
        for row, (prompt, response) in enumerate(zip(tiny.PROMPTS, responses, strict=True)):
            for t, token in enumerate(response):
                weights = np.exp(logits[row, len(prompt) - 1 + t] / 0.7)
                weights[[20, 21] + [2, 9] * (t < 2)] = 0
                assert_allclose(samples.logprobs[row, t], np.log(weights[token] / weights.sum()), atol=1e-4)


def test_responses_end_at_their_first_stop_and_are_never_rewritten():
    long = draw(SamplingConfig(max_new_tokens=12, min_new_tokens=2), samples_per_prompt=8)
    short = draw(SamplingConfig(max_new_tokens=5, min_new_tokens=2), samples_per_prompt=8)
    assert 0 < short.finished.sum() < long.finished.sum()
    assert {row[-1] for row, done in zip(long.responses.to_lists(), long.finished, strict=True) if done} == {2, 9}
    for whole, cut, done in zip(long.responses.to_lists(), short.responses.to_lists(), short.finished, strict=True):
        assert cut == whole[:5]
        assert len(cut) >= 3 and done == (cut[-1] in (2, 9))
        assert not {2, 9} & set(whole[:-1]) and not {20, 21} & set(whole) and max(whole) < tiny.VOCAB


def test_the_loop_ends_when_every_row_has_stopped():
    samples = draw(
        SamplingConfig(max_new_tokens=50), architecture=dataclasses.replace(tiny.GPT2, stop_ids=tuple(range(15)))
    )
    steps_run = np.asarray(samples.hidden).any((0, 2)).sum()
    assert samples.finished.all() and steps_run == samples.responses.lengths.max() < 50


def test_each_row_and_each_key_draws_afresh():
    config = SamplingConfig(max_new_tokens=12, min_new_tokens=12)
    first, second = (draw(config, jax.random.key(n), samples_per_prompt=8).responses.to_lists()[:8] for n in (0, 1))
    assert len(set(map(tuple, first + second))) == 16


def test_sharing_a_prompt_and_splitting_the_prefill_change_nothing():
    config = SamplingConfig(max_new_tokens=5, min_new_tokens=2)
    repeated = Sequences.from_lists([prompt for prompt in tiny.PROMPTS for _ in range(8)])
    apart = jaxrlhf.sample(tiny.params(ARCHITECTURE), repeated, KEY, ARCHITECTURE, config, prefill_tokens=40)
    chex.assert_trees_all_close(apart, draw(config, samples_per_prompt=8), atol=1e-4)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 1), (1, 8, 1)])
def test_decoding_in_stages_gives_what_one_loop_gives(mesh):
    architecture = dataclasses.replace(tiny.LLAMA, context=200, layers=1, stop_ids=(2, 5, 9))
    params = jaxrlhf.init_state(
        tiny.params(architecture, scale=0.2), architecture, tiny.config(), mesh=jaxrlhf.make_mesh(*mesh)
    ).policy
    plain, staged = (
        jaxrlhf.sample(
            params,
            Sequences.from_lists(tiny.PROMPTS[:4]),
            KEY,
            architecture,
            SamplingConfig(max_new_tokens=size, min_new_tokens=40),
            samples_per_prompt=8,
        )
        for size in (127, 128)
    )
    lengths = np.sort(staged.responses.lengths)
    assert 128 // 3 < lengths[24] < lengths[-1] - 10
    assert [row[:127] for row in staged.responses.to_lists()] == plain.responses.to_lists()
    assert_allclose(staged.logprobs[:, :127], plain.logprobs, atol=1e-4)
    if mesh == (1, 1, 1):  # Only a quarter of the rows ran to the end.
        assert np.asarray(staged.hidden)[:, lengths[-1] - 1].any(-1).sum() == 8


def test_a_response_that_would_pass_the_context_is_refused():
    with pytest.raises(jaxrlhf.InputError, match="context of 64"):
        draw(SamplingConfig(max_new_tokens=60))

"""The sampler, the rollout and the training pass see the same distributions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf import Sequences
from tests import tiny

pytestmark = pytest.mark.newest

SCORES = np.linspace(-1, 1, 8)


@pytest.mark.parametrize(
    ("architecture", "sampling"),
    [
        (tiny.GPT2, {}),
        (tiny.LLAMA, {"temperature": 0.5, "min_new_tokens": 3}),
        (tiny.GPT2, {"top_k": 3, "temperature": 1.5, "min_new_tokens": 2}),
        (tiny.LLAMA, {"top_p": 0.7}),
    ],
)
def test_the_first_minibatch_has_ratio_one_and_kl_is_never_negative(architecture, sampling):
    config = tiny.config(sampling=sampling)
    state = tiny.state(config, architecture)
    for step in range(3):
        rollout = jaxrlhf.rollout(state, tiny.prompts(), architecture, config)
        state, metrics = jaxrlhf.update(state, rollout, SCORES, architecture, config)
        assert metrics["policy/logprob_gap"] < 1e-5 and metrics["policy/clip_fraction"] == 0
        assert rollout.kl.min() >= 0
        if step == 0 and rollout.kept_ids is None:
            assert metrics["kl/sequence"] < 1e-5
            assert_allclose(rollout.logprobs, rollout.ref_logprobs, atol=1e-4)
        else:
            assert metrics["kl/sequence"] > 1e-3
    sampled = jaxrlhf.rollout(state, tiny.prompts(), architecture, config)
    given = jaxrlhf.rollout_from_tokens(
        state, sampled.prompts, sampled.responses, architecture, config, kept_ids=sampled.kept_ids
    )
    chex.assert_trees_all_close(given, sampled, atol=1e-4)


@pytest.mark.parametrize("kind", ["shared", "separate"])
@pytest.mark.parametrize("per", ["token", "prompt"])
def test_a_value_never_sees_its_own_token(kind, per):
    config = tiny.config(critic={"kind": kind, "per": per})
    prompts = Sequences.from_lists([[5, 6], [5, 6], [5, 7]])
    responses = Sequences.from_lists([[7, 8, 9, 10], [7, 11, 9, 10], [7, 8, 9, 10]])
    values = np.array(
        jaxrlhf.rollout_from_tokens(tiny.state(config, moved=True), prompts, responses, tiny.GPT2, config).values
    )
    assert_allclose(values[0, :2], values[1, :2], atol=1e-6)
    assert abs(values[0, 0] - values[2, 0]) > 1e-3
    if per == "token":
        assert abs(values[0, 2] - values[1, 2]) > 1e-3
    else:
        assert_allclose(values[:2], values[0, 0], atol=1e-6)


def test_stops_in_the_prompt_and_tokens_off_the_mask_are_attended_to():
    config = tiny.config()
    prompts = Sequences.from_lists([[5, 2, 6], [5, 3, 6], [5, 2, 6]])
    responses = Sequences(jnp.array([[7, 8, 2, 2], [7, 8, 9, 2], [7, 9, 2, 2]]), jnp.array([3, 3, 3]))
    mask = jnp.array([[1, 0, 1, 1]] * 3)
    rollout = jaxrlhf.rollout_from_tokens(tiny.state(config), prompts, responses, tiny.GPT2, config, mask=mask)
    assert rollout.mask.tolist() == [[True, False, True, False]] * 3
    assert rollout.finished.tolist() == [True, False, True]
    assert abs(rollout.logprobs[0, 0] - rollout.logprobs[1, 0]) > 1e-3
    assert abs(rollout.logprobs[0, 2] - rollout.logprobs[2, 2]) > 1e-3


def test_given_tokens_need_the_ids_that_top_k_kept():
    config = tiny.config(sampling={"top_k": 3})
    with pytest.raises(jaxrlhf.InputError, match="kept_ids"):
        jaxrlhf.rollout_from_tokens(tiny.state(config), tiny.prompts(), tiny.prompts(), tiny.GPT2, config)


@pytest.mark.parametrize(
    ("sampling", "token", "kept"),
    [({"min_new_tokens": 3}, tiny.EOS, None), ({}, tiny.VOCAB + 1, None), ({"top_k": 2}, 9, [7, 8])],
)
def test_a_token_that_could_not_have_been_drawn_does_not_pass_as_certain(sampling, token, kept):
    config = tiny.config(sampling=sampling)
    state, prompts = tiny.state(config), Sequences.from_lists([[5], [5]])
    responses = Sequences.from_lists([[7, 8], [7, token]])

    def given(mask=None):
        kept_ids = kept and jnp.tile(jnp.array(kept), (2, 2, 1))
        return jaxrlhf.rollout_from_tokens(state, prompts, responses, tiny.GPT2, config, kept_ids=kept_ids, mask=mask)

    with pytest.raises(jaxrlhf.InputError, match="token 1 of response 1 could not have been drawn"):
        given()
    assert np.isfinite(given(mask=jnp.array([[1, 1], [1, 0]])).logprobs).all()
    traced = jax.jit(given)()
    assert np.isneginf(traced.logprobs).tolist() == [[False, False], [False, True]]
    assert jaxrlhf.update(state, traced, [0, 1], tiny.GPT2, config)[1]["optimizer/skipped"] == 1


def test_each_step_draws_new_responses():
    config = tiny.config(sampling={"max_new_tokens": 10, "min_new_tokens": 10})
    state, prompts = tiny.state(config), Sequences.from_lists([[5, 6]] * 8)
    first, again, second = (
        jaxrlhf.rollout(state.replace(step=state.step + n), prompts, tiny.GPT2, config).responses.to_lists()
        for n in (0, 0, 1)
    )
    assert first == again and len(set(map(tuple, first + second))) == 16


def test_float32_asks_for_full_precision_and_bfloat16_keeps_float32_masters():
    def lowered(config):
        step = jaxrlhf.make_ppo_step(tiny.LLAMA, config, lambda rollout: rollout.finished * 1.0)
        return [
            line
            for line in step.lower(tiny.state(config, tiny.LLAMA), tiny.prompts()).as_text().splitlines()
            if "dot_general" in line
        ]

    products = lowered(tiny.config())
    assert len(products) > 50 and all("HIGHEST, HIGHEST" in line for line in products)
    config = tiny.config(compute={"dtype": "bfloat16"})
    assert sum("xbf16>, tensor" in line for line in lowered(config)) > 50
    state = tiny.state(config, tiny.LLAMA)
    rollout = jaxrlhf.rollout(state, tiny.prompts(), tiny.LLAMA, config)
    state, metrics = jaxrlhf.update(state, rollout, SCORES, tiny.LLAMA, config)
    assert {x.dtype.name for x in jax.tree.leaves((state.trainable, state.opt_state, rollout.logprobs))} == {
        "float32",
        "int32",
    }
    assert {x.dtype.name for x in jax.tree.leaves(state.reference)} == {"bfloat16"}
    assert metrics["policy/logprob_gap"] < 0.05

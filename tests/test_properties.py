"""Masks and GAE on seeded random input, against plain loops and against rlax."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import jaxrlhf

pytestmark = pytest.mark.newest

SHAPE = (3, 7)
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
numbers = arrays(np.float32, SHAPE, elements=st.floats(-5, 5, width=32))
masks = arrays(bool, SHAPE)
fractions = st.floats(0, 1, width=32)
gae = jax.jit(jaxrlhf.gae)


@seeded
@given(arrays(np.int32, SHAPE, elements=st.integers(0, 9)))
def test_lengths_end_at_the_first_stop(tokens):
    lengths, finished = jaxrlhf.response_lengths(tokens, (2, 9))
    for row, mask, done in zip(tokens, np.asarray(jaxrlhf.length_mask(lengths, SHAPE[1])), finished, strict=True):
        assert mask.tolist() == [not {2, 9} & set(row[:t]) for t in range(len(row))]
        assert done == bool({2, 9} & set(row))


@seeded
@given(numbers, masks)
def test_whiten_sees_only_the_mask(x, mask):
    whitened = np.asarray(jaxrlhf.whiten(np.where(mask, x, np.nan), mask))
    assert not whitened[~mask].any()
    if mask.any():
        real = x[mask].astype(float)
        assert_allclose(whitened[mask], (real - real.mean()) / np.sqrt(real.var() + 1e-8), atol=1e-3)


@seeded
@given(numbers, numbers, masks)
def test_rewards_sum_to_the_score_less_the_penalty(logprobs, ref_logprobs, mask):
    scores = np.array([0.7, -2, 3])
    rewards = jaxrlhf.kl_penalized_rewards(scores, logprobs, ref_logprobs, mask, 0.3)
    assert_allclose(
        rewards.sum(-1), scores * mask.any(-1) - 0.3 * ((logprobs - ref_logprobs) * mask).sum(-1), atol=1e-4
    )


@seeded
@given(numbers, numbers, masks, fractions, fractions)
def test_gae_is_the_discounted_sum_of_errors_over_the_real_tokens(rewards, values, mask, gamma, lam):
    advantages, returns = map(
        np.asarray, gae(np.where(mask, rewards, np.nan), np.where(mask, values, np.inf), mask, gamma, lam)
    )
    assert not advantages[~mask].any() and not returns[~mask].any()
    for row, real in enumerate(mask):
        errors = rewards[row, real] + gamma * np.pad(values[row, real], (0, 1))[1:] - values[row, real]
        expected = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]
        assert_allclose(advantages[row, real], expected, atol=1e-4)
        assert_allclose(returns[row, real], expected + values[row, real], atol=1e-4)


@pytest.mark.oracle
@seeded
@given(numbers, numbers, st.integers(1, SHAPE[1]), fractions, fractions)
def test_gae_agrees_with_rlax(rewards, values, length, gamma, lam):
    import rlax

    ours, _ = gae(rewards, values, np.broadcast_to(np.arange(SHAPE[1]) < length, SHAPE), gamma, lam)
    discounts = np.float32(gamma) * (np.arange(SHAPE[1]) < length - 1).astype(np.float32)
    theirs = jax.jit(rlax.truncated_generalized_advantage_estimation)(
        rewards[0], discounts, np.float32(lam), np.append(values[0], np.float32(0))
    )
    assert_allclose(ours[0, :length], theirs[:length], atol=1e-4)

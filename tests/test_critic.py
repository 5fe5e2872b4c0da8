"""The default critic: its regression, what it learns, and what it leaves alone."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from benchmarks import early_tokens
from jaxrlhf.ops.ridge import PENALTIES, init_ridge, ridge_moments, ridge_solution, update_ridge
from tests import tiny
from tests.test_update import CONFIG, SCORES, descend, fixed_rollout, targets_of


@jax.jit
def learn(ridge, x, y):
    return update_ridge(ridge, ridge_moments(ridge, x, y, jnp.ones(len(y))))


def stream(target, batches=30, features=24):
    """Features of very different scales and means, as a language model's are."""
    generator, ridge = np.random.default_rng(0), init_ridge(features)
    scales, means = np.geomspace(0.01, 100, features), np.geomspace(0.01, 100, features) * 5
    for _ in range(batches):
        x = generator.standard_normal((16, features))
        ridge = learn(ridge, x * scales + means, target(x, generator.standard_normal(16)))
    x = generator.standard_normal((2000, features))
    slope, intercept = ridge_solution(ridge)
    return (x * scales + means) @ slope + intercept, target(x, 0 * x[:, 0])


def test_each_candidate_is_the_ridge_solution_of_the_weighted_samples():
    generator = np.random.default_rng(0)
    x, y, weights = generator.normal(3, 2, (40, 6)), generator.normal(5, 1, 40), generator.integers(0, 3, 40)
    littered = np.where(weights[:, None], x, np.nan)
    ridge = init_ridge(6)
    parts = [ridge_moments(ridge, littered[rows], y[rows], weights[rows] * 1.0) for rows in np.split(np.arange(40), 2)]
    ridge = update_ridge(ridge, optax.tree.add(*parts))

    x, y = np.repeat(x, weights, 0), np.repeat(y, weights)
    standard = (x - x.mean(0)) / x.std(0)
    for penalty, slope in zip(PENALTIES, ridge.slopes[1:], strict=True):
        rows = np.concatenate([standard, np.sqrt(penalty * len(x)) * np.eye(6)])
        expected = np.linalg.lstsq(rows, np.append(y - y.mean(), np.zeros(6)))[0] / x.std(0)
        assert_allclose(slope, expected, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_regression_finds_a_signal_of_any_scale(scale):
    predicted, truth = stream(lambda x, noise: scale * (100 + x[:, 0] - x[:, -1] + 0.5 * noise))
    assert np.mean((predicted - truth) ** 2) < 0.05 * truth.var()


def test_the_regression_does_not_fit_noise():
    predicted, _ = stream(lambda x, noise: noise, features=200)
    assert predicted.var() < 0.02


def test_a_batch_that_is_not_finite_changes_nothing():
    ridge = learn(init_ridge(2), np.eye(2), np.array([1.0, 2]))
    chex.assert_trees_all_equal(learn(ridge, np.eye(2), np.array([np.nan, 2])), ridge)


def test_the_critics_targets_are_the_rewards_that_followed_whatever_the_policys_lambda():
    rollout = fixed_rollout(tiny.state(CONFIG, moved=True), CONFIG)
    targets = targets_of(rollout, SCORES, tiny.config(algorithm={"lam": 0.5, "whiten_advantages": False}))
    assert_allclose(targets.returns, SCORES[:, None] * rollout.mask, atol=1e-5)
    assert_allclose(
        targets.advantages, jaxrlhf.gae(targets.rewards, rollout.values, rollout.mask, 1, 0.5)[0], atol=1e-5
    )


def test_the_value_loss_leaves_a_shared_trunk_alone_and_trains_a_separate_one():
    def value_loss(predictions, targets, *_):
        return (predictions.values - targets.returns) ** 2, {}

    assert optax.tree.norm(descend(CONFIG, loss_fn=value_loss)[0]["policy"]) == 0
    separate = descend(tiny.config(critic={"kind": "separate"}), loss_fn=value_loss)[0]
    assert optax.tree.norm(separate["policy"]) == 0 and optax.tree.norm(separate["critic"]["trunk"]) > 0.1
    assert optax.tree.norm(descend(tiny.config(critic={"fit": "gradient"}), loss_fn=value_loss)[0]["policy"]) > 0.1


@pytest.mark.parametrize("per", ["token", "prompt"])
def test_at_the_default_rates_the_critic_explains_what_the_prompt_decides(per):
    """The prompt decides half of the score's variance, and noise the rest."""
    config = jaxrlhf.PPOConfig(sampling={"max_new_tokens": 24}, critic={"per": per})
    architecture = dataclasses.replace(tiny.GPT2, stop_ids=())
    state, explained = tiny.state(config, architecture), []
    step = jaxrlhf.make_ppo_step(architecture, config, lambda _, scores: scores)
    generator, of_prompts = np.random.default_rng(0), np.tile([1.0, -1], 8)
    prompts = jaxrlhf.Sequences.from_lists(tiny.PROMPTS * 2)
    for _ in range(40):
        noise = generator.standard_normal(16)
        scores = 300 + 50 * (of_prompts + noise)
        state, metrics = step(state, prompts, scores)
        explained.append([metrics["value/explained_variance"], 1 - noise.var() / (of_prompts + noise).var()])
    found, possible = np.mean(explained[-15:], 0)
    assert found > 0.8 * possible > 0.3 and abs(metrics["value/mean"] - 300) < 30


def test_by_default_a_score_reaches_the_first_tokens_of_a_long_response():
    """Chance is 0.25, which is where a lambda of 0.95 stays."""
    (result,) = early_tokens.train(early_tokens.make_config("ppo", tokens=128), seeds=[0], steps=150)
    assert result["reward/score"] > 0.8

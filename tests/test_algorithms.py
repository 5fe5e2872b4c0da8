"""GRPO, RLOO, the variants of the loss, and PPO's options."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from tests import tiny
from tests.test_update import CONFIG, RESPONSES, SCORES, SGD, descend, fixed_rollout, targets_of

both = chex.variants(with_jit=True, without_jit=True)
A = jnp.array
close = functools.partial(assert_allclose, atol=1e-4)


class WorkedTest(chex.TestCase):
    @both
    def test_group_estimators(self):
        rewards, mask = (
            A([[0, 0, 3], [1, jnp.nan, 3], [7, 7, 7], [5, 9, 9]]),
            A([[1, 1, 1], [1, 0, 1], [1, 1, 1], [1, 0, 0]]),
        )
        close(
            self.variant(jaxrlhf.group_advantages)(rewards, mask),
            [[-0.7071, -0.7071, 1.4142], [-1, 0, 1], [0] * 3, [0] * 3],
        )
        unscaled = self.variant(functools.partial(jaxrlhf.group_advantages, scale_by_std=False))
        close(unscaled(rewards, mask), [[-1, -1, 2], [-1, 0, 1], [0] * 3, [0] * 3])
        close(
            self.variant(jaxrlhf.leave_one_out_advantages)(rewards, mask),
            [[-1.5, -1.5, 3], [-2, 0, 2], [0] * 3, [0] * 3],
        )

    @both
    def test_separate_and_dual_clips(self):
        loss_of = self.variant(functools.partial(jaxrlhf.clipped_policy_loss, clip=0.2, clip_high=0.28, dual_clip=3))
        logprobs, advantages = jnp.log(A([1.25, 1.5, 0.5, 2, 5, 5])), A([1.0, 1, -1, -1, -1, 1])
        close(loss_of(logprobs, jnp.zeros(6), advantages), [[-1.25, -1.28, 0.8, 2, 3, -1.28], [0, 1, 1, 0, 1, 1]])
        close(jax.grad(lambda x: loss_of(x, jnp.zeros(6), advantages)[0].sum())(logprobs), [-1.25, 0, 0, 2, 0, 0])

    @both
    def test_denominators(self):
        weights_of = self.variant(jaxrlhf.loss_weights, static_argnums=1)
        losses, mask = A([[4, 9, 9, 9], [1, 1, 1, 9], [9] * 4]), A([[1, 0, 0, 0], [1, 1, 1, 0], [0] * 4])
        close(
            [(weights_of(mask, kind) * losses).sum() for kind in ("token", "sequence", "constant")], [1.75, 2.5, 0.875]
        )

    @both
    def test_a_sequence_ratio_gives_gspos_loss_and_gradient(self):
        config = jaxrlhf.PPOConfig(algorithm={"name": "grpo", "ratio": "sequence"}, kl={"placement": "reward"})
        mask, zeros = A([[True, True, False], [True, True, True]]), jnp.zeros((2, 3))
        logprobs, advantages = jnp.log(A([[2, 0.605, 1], [2, 2, 2]])), A([[2.0], [1]])

        def ours(logprobs):
            targets = jaxrlhf.Targets(mask, *[zeros] * 5, advantages * mask, zeros)
            loss, _ = jaxrlhf.ppo_loss(jaxrlhf.Predictions(logprobs, zeros, zeros, None), targets, 0.0, config)
            return (loss * jaxrlhf.loss_weights(mask, "sequence")).sum()

        value, gradient = self.variant(jax.value_and_grad(ours))(logprobs)
        close(value, -(1.1 * 2 + 1.2) / 2)  # The first ratio is sqrt(2 x 0.605); the second, 2, is clipped.
        close(gradient, [[-1.1 * 2 / 4] * 2 + [0], [0] * 3])

    @both
    def test_the_pairwise_loss(self):
        close(
            self.variant(jaxrlhf.pairwise_loss)(A([np.log(3), 1, -200]), A([0.0, 1, 200]), 0.0),
            [-np.log(0.75), np.log(2), 400],
        )
        close(self.variant(jaxrlhf.pairwise_loss)(A(1.0), A(1.0), 0.1), np.log(2) + 0.4)


def test_each_algorithm_has_its_own_defaults_and_given_settings_win():
    def summary(name, **groups):
        config = jaxrlhf.PPOConfig(algorithm={"name": name}, **groups)
        return (
            config.kl.placement,
            config.kl_estimator,
            config.kl.coef,
            config.algorithm.denominator,
            config.algorithm.whiten_advantages,
        )

    assert summary("ppo") == ("reward", "k1", 0.02, "token", True)
    assert summary("grpo") == ("loss", "k3", 0.04, "sequence", False)
    assert summary("rloo") == ("reward", "k1", 0.03, "constant", False)
    assert summary("grpo", kl={"placement": "reward", "coef": 0.05})[:3] == ("reward", "k1", 0.05)
    assert jaxrlhf.PPOConfig(algorithm={"name": "grpo"}).batch.rows == 128
    with pytest.raises(ValueError, match="samples_per_prompt to 2"):
        summary("rloo", batch={"samples_per_prompt": 1})
    with pytest.raises(ValueError, match="no critic"):
        summary("grpo", critic={"kind": "separate"})


@pytest.mark.parametrize(("name", "size"), [("grpo", 1), ("rloo", 3 / 7)])
def test_group_algorithms_allocate_no_critic_and_weigh_tokens_their_own_way(name, size):
    config = tiny.config(
        algorithm={"name": name},
        batch={"prompts": 4, "samples_per_prompt": 2},
        kl={"coef": 0},
        compute={"microbatch_tokens": 30},
    )
    state = tiny.state(config)
    assert state.critic == {} and set(state.opt_state) == {"policy"}
    rollout = fixed_rollout(state, config)
    signs, lengths = np.tile([-1, 1], 4), np.asarray(rollout.responses.lengths)
    close(targets_of(rollout, SCORES, config).advantages, size * signs[:, None] * rollout.mask)
    _, metrics = jaxrlhf.update(state, rollout, SCORES, tiny.GPT2, config)
    close(metrics["loss/total"], 0 if name == "grpo" else -size * signs @ lengths / (8 * 6))
    assert metrics["reward/equal_groups"] == 0 and "loss/value" not in metrics
    _, metrics = jaxrlhf.update(state, rollout, np.float32([1, 1, 2, 2, 3, 3, 4, 5]), tiny.GPT2, config)
    assert metrics["reward/equal_groups"] == 0.75


def test_during_warm_up_only_the_critic_learns_and_at_its_own_rate():
    config = tiny.config(critic={"warmup_steps": 1, "learning_rate": 0.5})
    start = tiny.state(config)
    rollout = fixed_rollout(start, config)
    first, _ = jaxrlhf.update(start, rollout, SCORES, tiny.GPT2, config)
    chex.assert_trees_all_equal((first.policy, first.opt_state["policy"]), (start.policy, start.opt_state["policy"]))
    close(abs(first.critic["head"]["value"]["bias"]), 0.5)  # Adam's first step is the learning rate.
    second, _ = jaxrlhf.update(first, rollout, SCORES, tiny.GPT2, config)
    close(abs(second.policy["trunk"]["norm"]["scale"] - start.policy["trunk"]["norm"]["scale"]), 1e-2)


def test_whitened_rewards_have_spread_one():
    rollout = fixed_rollout(tiny.state(CONFIG), CONFIG)
    plain, whitened = (
        np.asarray(targets_of(rollout, SCORES, tiny.config(algorithm={"whiten_rewards": x})).rewards)[
            np.asarray(rollout.mask)
        ]
        for x in (False, True)
    )
    close(whitened, plain / plain.std())


@pytest.mark.parametrize("name", ["grpo", "rloo", "ppo"])
def test_whitening_rewards_does_not_pay_for_length(name):
    config = tiny.config(
        algorithm={"name": name, "whiten_rewards": True}, batch={"prompts": 4, "samples_per_prompt": 2}
    )
    targets = targets_of(fixed_rollout(tiny.state(CONFIG), CONFIG), np.ones(8), config)
    close(targets.advantages, 0)


def test_a_constant_denominator_does_not_depend_on_the_padding():
    config = tiny.config(algorithm={"denominator": "constant"})

    def padded_to_twelve(rollout):
        responses = jaxrlhf.Sequences.from_lists(RESPONSES, width=12)
        return fixed_rollout(tiny.state(config, moved=True, optimizer=SGD), config, responses=responses)

    narrow, wide = descend(config)[0], descend(config, change=padded_to_twelve)[0]
    chex.assert_trees_all_close(narrow["policy"], wide["policy"], atol=1e-5)
    assert optax.tree.norm(narrow["policy"]) > 0.1


@pytest.mark.parametrize("denominator", ["sequence", "constant"])
def test_the_parts_of_the_loss_add_up_to_the_total(denominator):
    algorithm = {"denominator": denominator, "entropy_coef": 0.3, "whiten_advantages": False}
    config = tiny.config(algorithm=algorithm, kl={"placement": "loss"})
    metrics = descend(config)[1]
    weights = {"policy": 1, "value": config.critic.coef, "kl": config.kl.coef, "entropy": 0.3}
    parts = [weight * metrics[f"loss/{name}"] for name, weight in weights.items()]
    close(sum(parts), metrics["loss/total"])
    assert min(map(abs, parts)) > 1e-3


def test_a_kl_limit_ends_the_epochs_before_the_update_that_finds_it_passed():
    limited = tiny.config(batch={"epochs": 4}, algorithm={"max_approx_kl": 1e-4})
    (change, metrics), (one_update, _) = descend(limited), descend(CONFIG)
    assert metrics["optimizer/updates"] == 1 and metrics["optimizer/skipped"] == 0
    assert metrics["policy/approx_kl"] > 1e-4
    chex.assert_trees_all_close(change["policy"], one_update["policy"], atol=1e-5)


def test_the_schedule_follows_the_steps_even_if_updates_are_left_out():
    config = tiny.config(
        batch={"epochs": 4}, algorithm={"max_approx_kl": 1e-6}, optimizer={"schedule": "linear", "decay_steps": 4}
    )
    state, rates = tiny.state(config), []
    for _ in range(5):
        state, metrics = jaxrlhf.update(state, fixed_rollout(state, config), SCORES, tiny.GPT2, config)
        rates.append(metrics["optimizer/learning_rate"] / config.optimizer.learning_rate)
    close(rates, [1, 0.75, 0.5, 0.25, 0])


def test_pretraining_adds_its_weighted_language_model_gradient():
    text = [5, 6, 7, 8, 2]
    batch = jaxrlhf.pack_examples([jaxrlhf.Example.next_tokens(text, [True] * 5)], width=8, rows_per_pass=1, most=2)
    mixed, metrics = descend(
        tiny.config(algorithm={"pretraining_coef": 0.5}), pretraining=jax.tree.map(lambda x: x[None], batch)
    )

    def language_loss(params):
        inputs = jaxrlhf.Inputs.from_sequences(jaxrlhf.Sequences.from_lists([text[:-1]]))
        return -jaxrlhf.token_logprobs(
            jaxrlhf.LanguageModel(tiny.GPT2).apply({"params": params}, inputs), A([text[1:]])
        ).mean()

    loss, gradient = jax.jit(jax.value_and_grad(language_loss))(tiny.state(CONFIG, moved=True, optimizer=SGD).policy)
    close(metrics["loss/pretraining"], loss)
    chex.assert_trees_all_close(
        mixed["policy"], optax.tree.add_scale(descend(CONFIG)[0]["policy"], 0.5, gradient), atol=1e-5
    )

"""The update on fixed rollouts. With plain gradient descent at rate 1, a change of weights is a gradient."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf import Sequences
from jaxrlhf.learning.optimizer import apply_if, learning_rate_schedule, make_optimizer
from jaxrlhf.ppo.forward import shape_for
from tests import tiny

pytestmark = pytest.mark.newest

SGD = optax.sgd(1.0)
CONFIG = tiny.config()
SCORES = np.linspace(-1, 2, 8, dtype=np.float32)
RESPONSES = [[7, 2], [2], [8, 9, 10, 11, 12, 13], [5, 5, 2], [3, 4, 5, 6, 7, 2], [9, 2], [4] * 6, [6, 7, 8, 2]]


def fixed_rollout(state, config, prompts=None, responses=None):
    responses = responses or Sequences.from_lists(RESPONSES)
    return jaxrlhf.rollout_from_tokens(state, prompts or tiny.prompts(), responses, tiny.GPT2, config)


def descend(config, scores=SCORES, change=lambda rollout: rollout, **options):
    state = tiny.state(config, moved=True, optimizer=SGD)
    rollout = change(fixed_rollout(state, config))
    new, metrics = jaxrlhf.update(state, rollout, scores, tiny.GPT2, config, optimizer=SGD, **options)
    return optax.tree.sub(state.trainable, new.trainable), metrics


def targets_of(rollout, scores, config, kl_coef=0.0, scored=(True,) * 8):
    return jaxrlhf.make_targets(rollout, scores, kl_coef, config, scored=jnp.array(scored))


def test_scores_for_each_token_stay_where_they_are_and_adjustments_land_on_the_last():
    rollout = fixed_rollout(tiny.state(CONFIG), CONFIG)
    scores = np.tile(np.arange(1.0, 7), (8, 1))
    assert targets_of(rollout, scores, CONFIG).rewards[3].tolist() == [1, 2, 3, 0, 0, 0]
    assert targets_of(rollout, scores, tiny.config(score={"clip": 4})).rewards[3].tolist() == [1, 2, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("mask", "expected"), [([1, 0, 1], [7, 0, 1]), ([1, 0, 0], [8, 0, 0]), ([0, 1, 1], [0, 7, 1]), ([0, 0, 0], [0] * 3)]
)
def test_a_score_on_a_token_that_the_policy_did_not_write_goes_to_the_action_before_it(mask, expected):
    rollout = fixed_rollout(tiny.state(CONFIG), CONFIG)
    rollout = rollout.replace(mask=rollout.mask.at[3, :3].set(np.array(mask, bool)))
    scores = np.zeros((8, 6))
    scores[3] = [2, 5, 1, np.nan, 99, 99]  # The response has three tokens.
    assert targets_of(rollout, scores, CONFIG).rewards[3].tolist() == [*expected, 0, 0, 0]


def test_scores_are_normalised_over_the_scored_rows_and_then_clipped():
    rollout, config = fixed_rollout(tiny.state(CONFIG), CONFIG), tiny.config(score={"normalize": True, "clip": 1.5})
    targets = targets_of(rollout, [5.0, 5, 5, 5, 10, 99, 99, 99], config, scored=[True] * 5 + [False] * 3)
    assert_allclose(targets.rewards.sum(-1), [-0.5] * 4 + [1.5, 0, 0, 0], atol=1e-5)


def test_what_padding_holds_changes_nothing():
    config = tiny.config(kl={"placement": "loss", "estimator": "exact"}, critic={"kind": "separate"})

    def litter(rollout):
        def ids(rows):
            junk = np.random.default_rng(0).integers(-5, 500, rows.tokens.shape)
            return rows._replace(tokens=jnp.where(jaxrlhf.length_mask(rows.lengths, junk.shape[1]), rows.tokens, junk))

        rollout = fixed_rollout(
            tiny.state(config, moved=True, optimizer=SGD), config, ids(rollout.prompts), ids(rollout.responses)
        )
        names = ("logprobs", "ref_logprobs", "values", "entropy", "kl")
        rollout = rollout.replace(ref_hidden=jnp.where(rollout.mask[..., None], rollout.ref_hidden, jnp.nan))
        return rollout.replace(**{name: jnp.where(rollout.mask, getattr(rollout, name), jnp.nan) for name in names})

    clean = descend(config)
    chex.assert_trees_all_equal(clean, descend(config, change=litter))
    assert all(optax.tree.norm(part) > 1e-3 for part in (clean[0]["policy"], *clean[0]["critic"].values()))
    assert_allclose(clean[1]["loss/kl"] * clean[1]["response/length"], clean[1]["kl/sequence"], rtol=1e-4)


def test_microbatches_chunks_remat_and_wider_padding_change_nothing():
    def widen(rollout):
        return rollout.replace(prompts=Sequences.from_lists(tiny.PROMPTS, width=9))

    split = tiny.config(compute={"microbatch_tokens": 30, "logit_tokens": 8, "remat": True})
    chex.assert_trees_all_close(descend(CONFIG), descend(split, change=widen), atol=1e-5)


def test_sharing_a_prompt_among_its_samples_changes_nothing():
    def siblings(rollout):
        return rollout.replace(prompts=jax.tree.map(lambda x: jnp.repeat(x[2:4], 4, 0), rollout.prompts))

    shared = tiny.config(batch={"prompts": 2, "samples_per_prompt": 4})
    assert shape_for(tiny.GPT2, shared, 8, 5, 6).shared
    assert shape_for(tiny.GPT2, shared, 8, 1000, 6).width == 1024  # Even a prompt that is longer than a pass.
    chex.assert_trees_all_close(descend(CONFIG, change=siblings)[0], descend(shared, change=siblings)[0], atol=1e-5)


def test_the_mean_is_over_tokens_and_not_over_microbatches():
    config = tiny.config(batch={"prompts": 2}, compute={"microbatch_tokens": 1})
    state = tiny.state(config)
    rollout = fixed_rollout(state, config, Sequences.from_lists([[5], [5]]), Sequences.from_lists([[4], [1, 1, 1]]))
    _, metrics = jaxrlhf.update(
        state, rollout, np.zeros(2), tiny.GPT2, config, loss_fn=lambda _, targets, *__: (targets.tokens * 1.0, {})
    )
    assert metrics["loss/total"] == 1.75


def test_a_row_without_a_score_leaves_the_loss_and_every_statistic():
    scored = np.array([1, 0, 1, 1, 0, 1, 1, 1], bool)
    gradient, metrics = descend(CONFIG, np.where(scored, SCORES, np.nan), scored=scored)
    expected, expected_metrics = descend(CONFIG, SCORES[scored], lambda r: jax.tree.map(lambda x: x[scored], r))
    assert metrics.pop("reward/scored") == 0.75 and expected_metrics.pop("reward/scored") == 1
    chex.assert_trees_all_close((gradient, metrics), (expected, expected_metrics), atol=1e-5)


@pytest.mark.parametrize(
    ("unfinished", "expected"), [({}, 5), ({"penalty": 1.5}, 3.5), ({"score": -1}, -1), ({"drop": True}, None)]
)
def test_unfinished_responses_are_treated_by_setting(unfinished, expected):
    rollout = fixed_rollout(tiny.state(CONFIG), CONFIG)
    config = tiny.config(unfinished=unfinished)
    targets = targets_of(rollout, jnp.full(8, 5.0), config)
    assert targets.rewards[0].tolist() == [0, 5, 0, 0, 0, 0] and targets.rewards[4, 5] == 5
    assert targets.rewards[2].tolist() == [0, 0, 0, 0, 0, expected or 0]
    assert targets.mask[2].tolist() == [expected is not None] * 6


@pytest.mark.parametrize("placement", ["reward", "loss"])
def test_the_penalty_is_in_one_place_and_a_prompt_baseline_uses_the_return_to_go(placement):
    config = tiny.config(kl={"placement": placement}, critic={"per": "prompt"}, algorithm={"whiten_advantages": False})
    rollout = fixed_rollout(tiny.state(config, moved=True), config)
    targets = targets_of(rollout, SCORES, config, kl_coef=0.5)
    penalties = 0.5 * (placement == "reward") * np.array(rollout.logprobs - rollout.ref_logprobs)[2]
    assert_allclose(
        targets.advantages[2], SCORES[2] - np.cumsum(penalties[::-1])[::-1] - rollout.values[2, 0], atol=1e-5
    )


def test_a_kl_in_the_loss_is_recomputed_in_each_epoch():
    config = tiny.config(kl={"placement": "loss", "estimator": "k3"}, batch={"epochs": 2})
    state = tiny.state(config)
    _, metrics = jaxrlhf.update(state, fixed_rollout(state, config), SCORES, tiny.GPT2, config)
    assert metrics["kl/sequence"] < 1e-6 and metrics["loss/kl"] > 1e-3 and metrics["policy/logprob_gap"] < 1e-5


def test_every_epoch_visits_every_row_once():
    config, seen = tiny.config(batch={"epochs": 3, "minibatches": 4}), []

    def loss_fn(predictions, targets, *_):
        jax.debug.callback(lambda rows: seen.append(sorted(rows.tolist())), targets.advantages[:, 0], ordered=True)
        return predictions.logprobs, {}

    def row_numbers(rewards, *_):
        return jnp.broadcast_to(jnp.arange(8.0)[:, None], rewards.shape), rewards

    descend(config, loss_fn=loss_fn, advantage_fn=row_numbers)
    jax.effects_barrier()
    epochs = [seen[start : start + 4] for start in (0, 4, 8)]
    assert len(seen) == 12 and epochs[0] != epochs[1] != epochs[2]
    assert all(sorted(np.concatenate(epoch)) == list(range(8)) for epoch in epochs)


def test_a_loss_that_takes_its_own_mean_is_refused():
    with pytest.raises(jaxrlhf.InputError, match="for each token"):
        descend(CONFIG, loss_fn=lambda predictions, *_: (predictions.logprobs.mean(), {}))


def test_scores_as_a_list_of_any_numbers_compile_once():
    state = tiny.state(CONFIG)
    rollout = fixed_rollout(state, CONFIG)
    expected = jaxrlhf.update(state, rollout, np.arange(8.0), tiny.GPT2, CONFIG)[1]
    with tiny.compilations() as compiled:
        for scores in ([0, 1.0, 2, 3, 4, 5, 6, 7], [0.0, True, 2, 3.0, 4, 5, 6, 7]):
            chex.assert_trees_all_equal(jaxrlhf.update(state, rollout, scores, tiny.GPT2, CONFIG)[1], expected)
    assert compiled == []


def test_a_loss_may_be_a_plain_dataclass_whose_fields_change():
    @dataclasses.dataclass
    class Constant:
        value: float

        def __call__(self, predictions, *_):
            return 0 * predictions.logprobs + self.value, {}

    loss_fn = Constant(1.0)
    assert descend(CONFIG, loss_fn=loss_fn)[1]["loss/total"] == pytest.approx(1)
    with tiny.compilations() as compiled:
        descend(CONFIG, loss_fn=loss_fn)
    assert not [name for name in compiled if "update" in name]
    loss_fn.value = -5.0
    assert descend(CONFIG, loss_fn=loss_fn)[1]["loss/total"] == pytest.approx(-5)


def test_an_old_state_takes_a_new_configs_rate_and_coefficient_and_keeps_its_moments():
    state = tiny.state(CONFIG, moved=True)
    rollout = fixed_rollout(state, CONFIG)
    state, _ = jaxrlhf.update(state, rollout, SCORES, tiny.GPT2, CONFIG)
    changed = tiny.config(optimizer={"learning_rate": 0.4, "schedule": "linear", "decay_steps": 4}, kl={"coef": 0.5})
    state, metrics = jaxrlhf.update(state, rollout, SCORES, tiny.GPT2, changed)
    assert_allclose([metrics["optimizer/learning_rate"], metrics["kl/coef"]], [0.3, 0.5], rtol=1e-6)
    assert optax.tree.get(state.opt_state["policy"].inner_state, "count") == 2
    _, metrics = jaxrlhf.update(state.replace(kl_coef=state.kl_coef / 2), rollout, SCORES, tiny.GPT2, changed)
    assert metrics["kl/coef"] == 0.25


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ({"critic": {"kind": "separate"}}, {}, "critic.kind was shared .* now separate"),
        ({"critic": {"fit": "gradient"}}, {}, "critic.fit was least_squares"),
        ({"lora": {"rank": 2}}, {}, "lora was None"),
        ({}, {"optimizer": SGD}, "optimizer was the default"),
    ],
)
def test_a_config_that_needs_another_state_is_refused(groups, options, message):
    state = tiny.state(CONFIG)
    with pytest.raises(jaxrlhf.InputError, match=message):
        jaxrlhf.update(state, fixed_rollout(state, CONFIG), SCORES, tiny.GPT2, tiny.config(**groups), **options)


class TestBadBatches:
    @functools.cached_property
    def warm(self):
        """A state whose optimiser has momentum."""
        state = tiny.state(CONFIG, moved=True)
        return self.update(state, SCORES)[0]

    def update(self, state, scores, responses=None, scored=(True,) * 8):
        rollout = fixed_rollout(state, CONFIG, responses=responses)
        return jaxrlhf.update(state, rollout, scores, tiny.GPT2, CONFIG, scored=np.array(scored))

    def test_degenerate_batches_stay_finite(self):
        only_eos = Sequences.from_lists([[2]] * 8, width=6)
        for responses, scored in [(None, [True] * 8), (only_eos, [True] * 8), (only_eos, [True] + [False] * 7)]:
            state, metrics = self.update(self.warm, np.ones(8, np.float32), responses, scored)
            chex.assert_tree_all_finite((state, metrics))
            assert metrics["optimizer/skipped"] == 0

    def test_with_every_row_left_out_nothing_moves(self):
        state, metrics = self.update(self.warm, SCORES, scored=[False] * 8)
        chex.assert_tree_all_finite(metrics)
        chex.assert_trees_all_equal(state, self.warm.replace(step=self.warm.step + 1))

    def test_an_update_that_is_not_finite_is_always_skipped_and_reported(self):
        state = self.warm
        for count in range(1, 13):
            state, metrics = self.update(state, np.where(np.arange(8) == 3, np.nan if count % 2 else np.inf, SCORES))
            assert metrics["optimizer/skipped"] == 1 and state.skipped_in_a_row == count
        chex.assert_trees_all_equal((state.trainable, state.opt_state), (self.warm.trainable, self.warm.opt_state))
        assert self.update(state, SCORES)[0].skipped_in_a_row == 0


def test_small_updates_add_up_whatever_the_checkpoints_dtype():
    params = jax.tree.map(lambda x: jnp.ones(x.shape, jnp.bfloat16), tiny.params(tiny.GPT2))
    config = tiny.config(optimizer={"learning_rate": 1e-5, "max_grad_norm": None}, compute={"dtype": "bfloat16"})
    state = jaxrlhf.init_state(params, tiny.GPT2, config, mesh=tiny.one_device())
    step = functools.partial(apply_if, True, make_optimizer(config.optimizer), optax.tree.ones_like(state.policy))
    weights, _ = jax.lax.fori_loop(0, 1000, lambda _, carry: step(*carry), (state.policy, state.opt_state["policy"]))
    assert_allclose(weights["trunk"]["norm"]["scale"], 0.99, atol=1e-4)


def test_gradients_are_clipped_by_global_norm():
    optimizer, params = (
        make_optimizer(tiny.config(optimizer={"max_grad_norm": 1.0, "b1": 0}).optimizer),
        {"w": jnp.zeros(2)},
    )
    _, state = apply_if(True, optimizer, {"w": jnp.array([30.0, 40])}, params, optimizer.init(params))
    assert_allclose(optax.tree.get(state, "mu")["w"], [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize(("schedule", "quarter"), [("linear", 0.75), ("cosine", 0.85355)])
def test_schedules_count_ppo_steps(schedule, quarter):
    optimizer = {"learning_rate": 1, "warmup_steps": 2, "schedule": schedule, "decay_steps": 4}
    rate = learning_rate_schedule(tiny.config(optimizer=optimizer).optimizer, updates_per_step=2)
    assert_allclose([rate(count) for count in (0, 3, 4, 6, 12, 99)], [0.2, 0.8, 1, quarter, 0, 0], atol=1e-5)

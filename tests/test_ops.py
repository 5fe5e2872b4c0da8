"""The pure functions on worked numbers, jitted and not."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrlhf
from jaxrlhf.ops.draw import TOP_P_CAP, draw
from jaxrlhf.ops.masks import center

pytestmark = pytest.mark.newest

both = chex.variants(with_jit=True, without_jit=True)
A = jnp.array
close = functools.partial(assert_allclose, atol=1e-4)


class AlignmentTest(chex.TestCase):
    @both
    def test_a_token_gets_the_output_before_it(self):
        align = self.variant(jaxrlhf.align_to_response, static_argnums=2)
        outputs = A([[10, 11, 12, 13, 14], [20, 21, 22, 23, 24]])
        assert_array_equal(align(outputs, A([2, 1]), 3), [[11, 12, 13], [20, 21, 22]])

    @both
    def test_token_logprobs(self):
        logprobs = self.variant(jaxrlhf.token_logprobs)
        close(logprobs(jnp.log(A([[0.5, 0.3, 0.2], [1, 1, 2]])), A([1, 2])), np.log([0.3, 0.5]))
        assert logprobs(jnp.zeros((2, 3), jnp.bfloat16), A([0, 1])).dtype == jnp.float32
        assert np.isnan(logprobs(jnp.zeros((2, 3)), A([3, -1]))).all()

    @both
    def test_token_logprobs_refuses_other_shapes(self):
        for shape in [(2, 3), (1, 5), (2, 1), (5,), (2, 5, 1)]:
            with pytest.raises(AssertionError, match="assert_shape"):
                self.variant(jaxrlhf.token_logprobs)(jnp.zeros((2, 5, 7)), jnp.zeros(shape, int))


class MaskTest(chex.TestCase):
    @both
    def test_a_response_ends_at_its_first_stop(self):
        lengths_of = self.variant(jaxrlhf.response_lengths, static_argnums=1)
        lengths, finished = lengths_of(A([[5, 9, 6, 2], [5, 6, 7, 8], [7, 2, 2, 2], [5, 6, 7, 2]]), (2, 9))
        assert_array_equal(lengths, [2, 4, 2, 4])
        assert_array_equal(finished, [True, False, True, True])
        assert_array_equal(jaxrlhf.length_mask(lengths, 4)[2], [1, 1, 0, 0])

    @both
    def test_whiten(self):
        whiten = self.variant(jaxrlhf.whiten)
        close(whiten(A([1, 3, 100]), A([1, 1, 0])), [-1, 1, 0])
        close(whiten(A([1, 3, jnp.nan]), A([True, True, False])), [-1, 1, 0])
        close(self.variant(center)(A([1, jnp.nan, 3]), A([1, 0, 1])), [-1, 0, 1])

    @both
    def test_whiten_on_degenerate_input(self):
        whiten = self.variant(jaxrlhf.whiten)
        for x, mask in [([2.0, 2], [1, 1]), ([5.0, 7], [1, 0]), ([5.0, 7], [0, 0]), ([1000.1] * 7, [1] * 7)]:
            close(whiten(A(x), A(mask)), 0)
            chex.assert_tree_all_finite(jax.grad(lambda x, mask=mask: whiten(x, A(mask))[0])(A(x)))

    @both
    def test_a_mask_is_never_broadcast(self):
        with pytest.raises(AssertionError):
            self.variant(jaxrlhf.whiten)(jnp.ones((2, 3)), jnp.ones(3))


class RewardTest(chex.TestCase):
    @both
    def test_the_score_lands_once_on_the_last_real_token(self):
        logprobs = A([[-1, -2, -1, jnp.nan], [-1, 9, -3, 9], [9, 9, 9, 9]])
        mask = A([[1, 1, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0]])
        rewards = self.variant(jaxrlhf.kl_penalized_rewards)(A([0.7, 2, 5]), logprobs, jnp.full((3, 4), -2), mask, 0.1)
        close(rewards, [[-0.1, 0, 0.6, 0], [-0.1, 0, 2.1, 0], [0, 0, 0, 0]])

    @both
    def test_scores_of_another_shape_raise(self):
        for shape in [(1,), (2, 1), (3,)]:
            with pytest.raises(AssertionError):
                self.variant(jaxrlhf.kl_penalized_rewards)(jnp.ones(shape), *jnp.ones((3, 2, 3)), 0.1)

    @both
    def test_gae(self):
        gae = self.variant(jaxrlhf.gae)
        advantages, returns = gae(A([[0, 0, 1, 0]]), A([[0.2, 0.4, 0.6, 99]]), A([[1, 1, 1, 0]]), 1, 1)
        close(advantages, [[0.8, 0.6, 0.4, 0]])
        close(returns, [[1, 1, 1, 0]])
        close(gae(A([[1, 2]]), A([[0.5, 1]]), A([[1, 1]]), 0.9, 0.5)[0], [[1.4 + 0.45, 1]])

    @both
    def test_gae_carries_across_holes(self):
        advantages, _ = self.variant(jaxrlhf.gae)(A([[0, jnp.nan, 1]]), A([[0.2, 99, 0.6]]), A([[1, 0, 1]]), 1, 1)
        close(advantages, [[0.8, 0, 0.4]])


class KLTest(chex.TestCase):
    @both
    def test_estimators(self):
        p, q = jnp.log(A([0.5, 0.5])), jnp.log(A([0.8, 0.2]))
        close(self.variant(jaxrlhf.k1)(p, q), [-0.4700, 0.9163])
        close(self.variant(jaxrlhf.k2)(p, q), [0.1105, 0.4198])
        close(self.variant(jaxrlhf.k3)(p, q), [0.1300, 0.3163])
        close(self.variant(jaxrlhf.exact_kl)(p, q), 0.2231)
        close(self.variant(jaxrlhf.exact_kl)(jnp.log(A([1.0, 0])), q), -math.log(0.8))
        close(self.variant(jaxrlhf.entropy)(jnp.log(A([0.5, 0.5, 0]))), math.log(2))

    @both
    def test_expected_gradients_in_the_loss(self):
        reference, logits = jnp.log(A([0.8, 0.2])), jnp.zeros(2)
        for estimator, expected in [("exact", -0.3466), ("k2", -0.3466), ("k3", -0.3)]:
            config = jaxrlhf.PPOConfig(kl={"placement": "loss", "estimator": estimator})
            # The ratio that weights k2 makes its gradient the same whichever policy sampled.
            for sampler in [A([0.5, 0.5])] + [A([0.3, 0.7])] * (estimator != "k3"):

                def expected_loss(logits, config=config, sampler=sampler):
                    logprobs, zeros = jax.nn.log_softmax(logits), jnp.zeros(2)
                    predictions = jaxrlhf.Predictions(
                        logprobs, zeros, zeros, zeros + jaxrlhf.exact_kl(logprobs, reference)
                    )
                    targets = jaxrlhf.Targets(zeros == 0, A([0, 1]), jnp.log(sampler), reference, *[zeros] * 4)
                    return sampler @ jaxrlhf.ppo_loss(predictions, targets, A(1.0), config)[0]

                close(self.variant(jax.grad(expected_loss))(logits)[0], expected)

    @both
    def test_k3_stays_finite_and_keeps_pulling(self):
        value, gradient = self.variant(jax.value_and_grad(jaxrlhf.k3))(A(-101.0), A(-1.0))
        assert np.isfinite(value) and np.isfinite(gradient**2) and gradient < 0

    @both
    def test_only_rounding_is_clamped(self):
        exact_kl, p = self.variant(jaxrlhf.exact_kl), jnp.log(A([0.5, 0.5]))
        assert exact_kl(p, p + 4e-7) == 0
        close(exact_kl(p, p + 0.1), -0.1)

    @both
    def test_controllers(self):
        adapt = self.variant(functools.partial(jaxrlhf.adaptive_kl_coef, target=6, horizon=100))
        assert_allclose(adapt(A(0.2), A(12.0), 10), 0.204, rtol=1e-6)
        assert_allclose(adapt(A(0.204), A(12.0), 10), 0.20808, rtol=1e-6)
        assert_allclose(adapt(A(0.2), A(5.4), 10), 0.198, rtol=1e-6)
        assert adapt(A(0.2), A(jnp.nan), 10) == A(0.2) == self.variant(jaxrlhf.fixed_kl_coef)(A(0.2), A(12.0), 10)


class LossTest(chex.TestCase):
    @both
    def test_policy_loss_clips_only_what_would_gain(self):
        loss_of = self.variant(functools.partial(jaxrlhf.clipped_policy_loss, clip=0.2))
        logprobs, advantages = jnp.log(A([1.5, 1.5, 0.5, 0.5, 1.1])), A([1.0, -1, 1, -1, 2])
        loss, clipped = loss_of(logprobs, jnp.zeros(5), advantages)
        close(loss, [-1.2, 1.5, -0.5, 0.8, -2.2])
        assert_array_equal(clipped, [1, 0, 0, 1, 0])
        close(jax.grad(lambda x: loss_of(x, jnp.zeros(5), advantages)[0].sum())(logprobs), [0, 1.5, -0.5, 0, -2.2])

    @both
    def test_value_loss_with_and_without_clipping(self):
        loss_of = self.variant(jaxrlhf.clipped_value_loss, static_argnums=3)
        arguments = A([0.9, -1.0]), jnp.zeros(2), jnp.ones(2)
        close(loss_of(*arguments, 0.2), [[0.32, 2], [1, 0]])
        close(loss_of(*arguments, None), [[0.005, 2], [0, 0]])

    @both
    def test_the_whole_loss(self):
        config = jaxrlhf.PPOConfig(algorithm={"entropy_coef": 0.01}, critic={"coef": 0.5, "clip": None})
        one = jnp.ones((1, 1))
        predictions = jaxrlhf.Predictions(-one, 3 * one, 2 * one, None)
        targets = jaxrlhf.Targets(one > 0, one, -one, -5 * one, 0 * one, one, advantages=4 * one, returns=one)
        loss, _ = self.variant(jaxrlhf.ppo_loss, static_argnums=3)(predictions, targets, A(0.3), config)
        close(loss, [[-4 + 0.5 * 2 - 0.02]])


class DrawTest(chex.TestCase):
    def check(self, probs, expected, allowed=None, **cuts):
        allowed = jnp.ones(len(probs), bool) if allowed is None else A(allowed)
        many = jax.vmap(lambda key: draw(key, jnp.log(A(probs)) + 3, allowed, **cuts))
        drawn = self.variant(many)(jax.random.split(jax.random.key(0), 20_000))
        assert_allclose(np.bincount(drawn.token, minlength=len(probs)) / 20_000, expected, atol=0.012)
        close(drawn.logprob, np.log(np.array(expected)[drawn.token]))
        return drawn

    @both
    def test_blocks_give_the_softmax(self):
        probs = np.full(384, 0.2 / 380)
        probs[[3, 100, 130, 383]] = 0.1, 0.2, 0.35, 0.15
        self.check(probs, probs)

    @both
    def test_top_k_top_p_and_bans_renormalise(self):
        probs = [0.3, 0.5, 0.2]
        assert_array_equal(self.check(probs, [0.375, 0.625, 0], top_k=2).kept_ids[0], [1, 0])
        assert_array_equal(self.check(probs, [0.375, 0.625, 0], top_p=0.6).kept_ids[0], [1, 0, -1])
        self.check(probs, [0, 1, 0], top_k=2, top_p=0.6)
        self.check(probs, [0.6, 0, 0.4], allowed=[True, False, True])
        assert_array_equal(self.check(probs, [0.6, 0, 0.4], [True, False, True], top_k=9).kept_ids[0], [0, 2, -1])

    def test_top_p_alone_is_capped(self):
        drawn = draw(jax.random.key(0), jnp.zeros(4096), jnp.ones(4096, bool), top_p=0.9)
        close(drawn.logprob, -math.log(TOP_P_CAP))

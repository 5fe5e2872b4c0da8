"""The routine that turns hidden states into log-probs, entropy and KL."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrlhf.ops.head import Bans, HeadInput, token_statistics

pytestmark = pytest.mark.newest

close = functools.partial(assert_allclose, atol=1e-4)


def with_logits(logits, length=1):
    return HeadInput(jnp.tile(jnp.array(logits, float), (1, length, 1)), jnp.eye(len(logits)))


class WorkedTest(chex.TestCase):
    def statistics(self, policy, tokens, reference=None, kept=None, **options):
        def compute(policy, tokens, reference, kept):
            return token_statistics(policy, tokens, reference=reference, kept_ids=kept, chunk=2, **options)

        heads = [None if logits is None else with_logits(logits, len(tokens)) for logits in (policy, reference)]
        return self.variant(compute)(heads[0], jnp.array([tokens]), heads[1], kept)

    @chex.variants(with_jit=True, without_jit=True)
    def test_top_k_renormalises_the_policy_and_never_the_reference(self):
        result = self.statistics(np.log([0.5, 0.3, 0.2]), [0], np.log([0.6, 0.35, 0.05]), jnp.array([[[0, 1, -1]]]))
        close(result.logprobs, [[-0.4700]])
        close(result.ref_logprobs, [[np.log(0.6)]])
        close(result.kl, [[0.0514]])
        close(result.entropy, [[0.6616]])

    @chex.variants(with_jit=True, without_jit=True)
    def test_temperature_applies_to_both(self):
        result = self.statistics([0, np.log(3)], [1], [0, np.log(3)], temperature=0.5)
        close([result.logprobs, result.ref_logprobs, result.kl], [[[-0.1054]], [[-0.1054]], [[0]]])

    @chex.variants(with_jit=True, without_jit=True)
    def test_ids_that_the_tokenizer_lacks_hold_no_probability(self):
        logits = [0] * 5 + [50] * 3
        result = self.statistics(logits, [0, 1, 2, 3, 4], logits, bans=Bans(always=(5, 6, 7)))
        close([result.logprobs, result.ref_logprobs, -result.entropy], -1.6094)

    @chex.variants(with_jit=True, without_jit=True)
    def test_stops_are_banned_until_the_minimum_length(self):
        result = self.statistics([0] * 4, [0] * 5, [0] * 4, bans=Bans(stop_ids=(2,), min_new_tokens=3))
        close([result.logprobs[0], result.ref_logprobs[0]], [-np.log([3, 3, 3, 4, 4])] * 2)


@pytest.mark.parametrize("chunk", [1, 3, 7])
def test_chunks_give_the_plain_values_and_gradients(chunk):
    generator = np.random.default_rng(0)
    policy, reference = (HeadInput(generator.normal(size=(2, 7, 4)), generator.normal(size=(9, 4))) for _ in range(2))
    tokens, weights = generator.integers(8, size=(2, 7)), generator.normal(size=(3, 2, 7))

    def chunked(policy):
        result = token_statistics(policy, tokens, reference=reference, temperature=0.7, bans=Bans((8,)), chunk=chunk)
        return (weights * jnp.stack([result.logprobs, result.entropy, result.kl])).sum()

    def plain(policy):
        p, q = (jax.nn.log_softmax(head.hidden @ head.table[:8].T / 0.7) for head in (policy, reference))
        chosen = jnp.take_along_axis(p, tokens[..., None], -1)[..., 0]
        return (weights * jnp.stack([chosen, -(jnp.exp(p) * p).sum(-1), (jnp.exp(p) * (p - q)).sum(-1)])).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(function))(policy) for function in (chunked, plain))
    chex.assert_trees_all_close(ours, theirs, atol=1e-4)


def test_memory_does_not_hold_batch_by_time_by_vocabulary():
    batch, length, vocab = 8, 512, 8192

    def loss(policy):
        return token_statistics(policy, jnp.zeros((batch, length), int), chunk=8).logprobs.sum()

    policy = HeadInput(
        jax.ShapeDtypeStruct((batch, length, 16), "float32"), jax.ShapeDtypeStruct((vocab, 16), "float32")
    )
    memory = jax.jit(jax.grad(loss)).lower(policy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * batch * length * vocab / 8

"""The compiled step as a whole."""

import dataclasses
import itertools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf import Inputs, Sequences
from tests import tiny


def count_of(rollout, token):
    return ((rollout.responses.tokens == token) & rollout.mask).sum(-1) * 1.0


def test_the_step_is_rollout_then_update_and_compiles_once():
    config = tiny.config(kl={"coef": 0.2, "target": 1e-9, "horizon": 80}, critic={"kind": "separate"})
    chex.clear_trace_counter()
    step = jaxrlhf.make_ppo_step(tiny.GPT2, config, chex.assert_max_traces(count_of, n=1))
    start = tiny.state(config, moved=True)
    rollout = jaxrlhf.rollout(start, tiny.prompts(), tiny.GPT2, config)
    _, expected = jaxrlhf.update(start, rollout, count_of(rollout, 3), tiny.GPT2, config)
    layout = jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding), start)

    state, metrics = step(start, tiny.prompts(), 3)
    chex.assert_trees_all_close(metrics, expected, atol=1e-5)
    assert all(x.is_deleted() for x in jax.tree.leaves(start))
    assert jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding), state) == layout
    assert_allclose([metrics["kl/coef"], state.kl_coef], [0.2, 0.204], rtol=1e-6)

    state.opt_state["policy"].hyperparams["learning_rate"] /= 2
    shorter = Sequences.from_lists([[5]] * 8, width=5)
    with tiny.compilations() as compiled:
        state, metrics = step(state, shorter, 4)
    assert compiled == []
    assert_allclose([state.kl_coef, metrics["optimizer/learning_rate"]], [0.20808, 5e-3], rtol=1e-6)
    chex.assert_trees_all_equal(state.reference, tiny.params(tiny.GPT2))


def test_donation_spares_the_weights_that_the_state_was_made_from():
    params = jax.device_put(tiny.params(tiny.GPT2), jax.NamedSharding(tiny.one_device(), jax.P()))
    state = jaxrlhf.init_state(params, tiny.GPT2, tiny.config(critic={"kind": "separate"}))
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
    assert len(set(buffers)) == len(buffers)


@pytest.mark.parametrize(
    "settings",
    [{}, ({"critic": {"kind": "separate", "per": "prompt"}}), ({"algorithm": {"name": "rloo"}})],
)
def test_training_converges_to_the_known_optimum(settings):
    """pi*(y|x) is proportional to ref(y|x) exp(r(x, y) / coef), over all responses of up to three of four tokens."""
    architecture = dataclasses.replace(tiny.GPT2, vocab_size=4, layers=1, hidden_size=32, head_size=16, mlp_size=64)
    coef, temperature, prompts = 0.5, 0.8, [[0], [3, 1]]
    config = tiny.config(
        sampling={"max_new_tokens": 3, "temperature": temperature},
        batch={"prompts": 2, "samples_per_prompt": 128},
        kl={"coef": coef},
        **settings,
        optimizer={"learning_rate": 3e-3, "schedule": "linear", "decay_steps": 400},
        compute={"microbatch_tokens": 4096, "logit_tokens": 4096},
    )

    def reward(first_prompt_token, tokens, mask):
        liked = jnp.where(first_prompt_token == 0, 1, 3)[..., None]
        return 0.6 * ((tokens == liked) & mask).sum(-1) + 1.0 * (mask.sum(-1) == 2)

    start = tiny.params(architecture, scale=0.1)
    state = jaxrlhf.init_state(start, architecture, config, mesh=tiny.one_device())
    step = jaxrlhf.make_ppo_step(
        architecture, config, lambda r: reward(r.prompts.tokens[:, 0], r.responses.tokens, r.mask)
    )
    for _ in range(400):
        state, _ = step(state, Sequences.from_lists(prompts))

    every = [
        y
        for n in (1, 2, 3)
        for y in itertools.product(range(4), repeat=n)
        if 2 not in y[:-1] and (y[-1] == 2 or n == 3)
    ]

    def distribution(params, prompt):
        inputs = Inputs.from_sequences(Sequences.from_lists([[*prompt, *y] for y in every], width=5))
        logits = jax.jit(jaxrlhf.LanguageModel(architecture).apply)({"params": params}, inputs)
        probs = np.array(jax.nn.softmax(logits / temperature))[:, len(prompt) - 1 :]
        return np.array([probs[row, range(len(y)), y].prod() for row, y in enumerate(every)])

    for prompt in prompts:
        reference = distribution(start, prompt)
        assert_allclose(reference.sum(), 1, rtol=1e-5)
        rows = Sequences.from_lists(every)
        best = reference * np.exp(reward(np.array(prompt[0]), rows.tokens, jaxrlhf.length_mask(rows.lengths, 3)) / coef)
        best /= best.sum()
        assert abs(reference - best).sum() / 2 > 0.3
        assert abs(distribution(state.policy, prompt) - best).sum() / 2 < 0.05


def test_the_pure_functions_import_nothing_heavy_and_start_no_backend():
    program = """
import sys, jax
from jaxrlhf import PPOConfig, gae, make_ppo_step, sample
assert not {"transformers", "orbax", "torch"} & set(sys.modules)
PPOConfig()
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
assert jax.device_count() == 3
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

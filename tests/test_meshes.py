"""Eight simulated devices against one."""

import dataclasses
import functools
import math

import chex
import jax
import numpy as np
import optax
import pytest

import jaxrlhf
from tests import tiny

SGD = optax.sgd(1.0)
ODD = dataclasses.replace(tiny.LLAMA, heads=6, kv_heads=3, layers=1)  # No mesh here divides its key-value heads.
CONFIG = tiny.config(
    batch={"samples_per_prompt": 2, "minibatches": 2}, critic={"kind": "separate"}, optimizer={"learning_rate": 1e-3}
)


@functools.cache
def two_steps(shape):
    step = jaxrlhf.make_ppo_step(
        ODD, CONFIG, lambda rollout: (rollout.responses.tokens % 3).sum(-1) / 4, optimizer=optax.sgd(0.01)
    )
    start = tiny.state(CONFIG, ODD, jaxrlhf.make_mesh(*shape), moved=True, optimizer=optax.sgd(0.01))
    state, first = jax.block_until_ready(step(start, tiny.prompts()))
    with tiny.compilations() as compiled:
        state, second = step(state, tiny.prompts())
    assert compiled == []
    state, first, second = jax.device_get((state, first, second))
    # The value head's regressions also hold solutions that are not in use, some of them ill-conditioned.
    fits = {name: fit._replace(slopes=None, errors=None) for name, fit in state.head_fits.items()}
    return state.replace(opt_state=state.opt_state | {"value_head": fits}), first, second


@pytest.mark.parametrize("shape", [(2, 2, 2), (8, 1, 1), (1, 8, 1), (1, 2, 4)])
def test_a_mesh_matches_one_device(shape):
    chex.assert_trees_all_close(two_steps(shape), two_steps((1, 1, 1)), rtol=1e-5, atol=2e-6)


def test_on_a_fixed_rollout_gradients_match_and_repeat_exactly():
    config, scores = tiny.config(sampling={"top_k": 5}), np.arange(8.0)
    rollout = jax.device_get(jaxrlhf.rollout(tiny.state(config, moved=True), tiny.prompts(), tiny.GPT2, config))

    def gradient(shape):
        state = tiny.state(config, mesh=jaxrlhf.make_mesh(*shape), moved=True, optimizer=SGD)
        new, metrics = jax.device_get(jaxrlhf.update(state, rollout, scores, tiny.GPT2, config, optimizer=SGD))
        return optax.tree.sub(jax.device_get(state.trainable), new.trainable), metrics["loss/total"]

    (one, loss), (eight, sharded_loss) = gradient((1, 1, 1)), gradient((2, 2, 2))
    assert optax.tree.norm(optax.tree.sub(one, eight)) < 1e-5 * optax.tree.norm(one)
    assert math.isclose(loss, sharded_loss, rel_tol=1e-5)
    chex.assert_trees_all_equal(eight, gradient((2, 2, 2))[0])


def test_state_bytes_per_device_fall_with_fsdp_times_tensor():
    architecture = dataclasses.replace(ODD, vocab_size=50257, hidden_size=32)

    def per_device(shape):
        state = tiny.state(CONFIG, architecture, jaxrlhf.make_mesh(*shape))
        return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))

    whole = per_device((1, 1, 1))
    for shape in [(8, 1, 1), (1, 8, 1), (2, 2, 2), (1, 2, 4)]:
        assert per_device(shape) == pytest.approx(whole / (shape[1] * shape[2]), rel=0.01)


def test_leftover_devices_go_to_the_first_free_axis():
    def shape(**sizes):
        return tuple(jaxrlhf.make_mesh(**sizes).shape.values())

    assert [shape(), shape(tensor=2), shape(fsdp=2), shape(data=1, fsdp=2)] == [
        (1, 8, 1),
        (1, 4, 2),
        (4, 2, 1),
        (1, 2, 4),
    ]
    for sizes in ({"tensor": 3}, {"data": 4, "fsdp": 4, "tensor": 1}):
        with pytest.raises(jaxrlhf.InputError, match="8 device"):
            jaxrlhf.make_mesh(**sizes)

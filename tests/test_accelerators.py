"""What can be checked of TPUs and GPUs without one: kernels in interpret mode, lowering, bfloat16."""

import dataclasses
import functools
import os
import re
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import jaxrlhf
from jaxrlhf.models.attention import KeyValues, attend
from jaxrlhf.models.kernels import AttentionRule, choose_kernel, cudnn_attention, run_kernel, splash_attention
from jaxrlhf.sharding import abstract_mesh
from tests import tiny
from tests.shapes import write_shape

TIME = 200
LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"


def values_and_gradients(function, rule, packed):
    generator = np.random.default_rng(0)
    inputs = [generator.standard_normal((2, heads, TIME, 64), np.float32) for heads in (4, 2, 2)]
    weights = generator.standard_normal(inputs[0].shape, np.float32)
    time, rows = np.arange(TIME), np.ones((2, 1), np.int32)
    segments = np.stack([1 + (time > 70), time < 150]).astype(np.int32) if packed else None
    branches = rows * (time // 50) if packed == "shared" else None
    layout = jaxrlhf.Inputs(
        rows * time, rows * (time if branches is None else time % 50 + 50 * (time >= 50)), segments, branches
    )

    def outputs(*inputs):
        mixed, backward = jax.vjp(lambda *x: function(*x, layout, rule), *inputs)
        return mixed, backward(weights)

    return jax.jit(outputs)(*inputs)


def plain(queries, keys, values, layout, rule):
    return attend(queries, KeyValues(keys, values), layout, (), rule, fused=False)


RULES = [
    (AttentionRule(0.125), False),
    (AttentionRule(0.2, window=50, softcap=2.0), True),
    (AttentionRule(0.125, causal=False), True),
    (AttentionRule(0.125, window=80), "shared"),
]


@pytest.mark.parametrize(("rule", "packed"), RULES)
def test_splash_attention_matches_plain_attention_on_a_mesh(rule, packed):
    kernel = functools.partial(run_kernel, functools.partial(splash_attention, interpret=True))
    with jax.set_mesh(jaxrlhf.make_mesh(1, 2, 2)):
        fused = values_and_gradients(kernel, rule, packed)
    chex.assert_trees_all_close(*jax.device_get((fused, values_and_gradients(plain, rule, packed))), atol=1e-4)


@pytest.mark.parametrize(("rule", "packed"), RULES)
def test_cudnn_attention_matches_plain_attention(rule, packed, monkeypatch):
    """On a GPU this is cuDNN itself, in bfloat16. Elsewhere JAX's own implementation of the same call stands in."""
    rule = dataclasses.replace(rule, softcap=None)
    dtype, tolerance = "bfloat16", 0.1
    if jax.default_backend() != "gpu":
        dtype, tolerance = "float32", 1e-4
        call = jax.nn.dot_product_attention
        monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, **y: call(*x, **y | {"implementation": "xla"}))

    def kernel(queries, keys, values, layout, rule):
        heads = [x.astype(dtype) for x in (queries, keys, values)]
        return run_kernel(cudnn_attention, *heads, layout, rule).astype("float32")

    fused = values_and_gradients(kernel, rule, packed)
    chex.assert_trees_all_close(fused, values_and_gradients(plain, rule, packed), atol=tolerance)


def test_xla_takes_what_the_kernels_do_not():
    def chosen(platform, time=256, size=128, dtype="bfloat16", softcap=None):
        with jax.sharding.use_abstract_mesh(abstract_mesh((1, 1, 1), platform)):
            return choose_kernel(jax.ShapeDtypeStruct((1, 1, time, size), dtype), AttentionRule(1, softcap=softcap))

    assert (chosen("tpu"), chosen("gpu"), chosen("cpu")) == (splash_attention, cudnn_attention, None)
    assert {chosen("tpu", time=1), chosen("tpu", size=80), chosen("tpu", dtype="float32")} == {None}
    assert {chosen("gpu", size=256), chosen("gpu", softcap=50.0)} == {None}


def lower_llama(folder, mesh, platform, siblings=1):
    architecture = jaxrlhf.open_pretrained(folder).architecture
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        config = jaxrlhf.PPOConfig(
            sampling={"max_new_tokens": 512}, batch={"prompts": 256 // siblings, "samples_per_prompt": siblings}
        ).resolved()
    assert config.dtype == "bfloat16" and config.remat
    step = jaxrlhf.make_ppo_step(architecture, config, lambda rollout: rollout.finished * 1.0)
    prompts = jaxrlhf.Sequences(
        jax.ShapeDtypeStruct((256 // siblings, 512), "int32"), jax.ShapeDtypeStruct((256 // siblings,), "int32")
    )
    calls = [
        jax.export.DisabledSafetyCheck.custom_call(f"__cudnn$fmhaScaleBiasSoftmax{end}") for end in ("", "Backward")
    ]
    export = jax.export.export(step, platforms=[platform], disabled_checks=calls)
    exported = export(jaxrlhf.abstract_state(architecture, config, mesh), prompts)
    text = exported.mlir_module()
    assert exported.nr_devices == 64 and not re.search(r"x(\d{4})x\1xf32>", text.replace("4096x4096", ""))
    return text


@pytest.mark.parametrize("siblings", [1, 4])
def test_the_step_of_llama_3_8b_lowers_for_64_tpus(tmp_path, siblings):
    text = lower_llama(write_shape(tmp_path, LLAMA_8B), abstract_mesh((2, 8, 4), "tpu", "TPU v6 lite"), "tpu", siblings)
    assert all(f"splash_mha_{kernel}" in text for kernel in ("fwd", "dq", "dkv"))


def test_the_step_of_llama_3_8b_lowers_for_64_gpus(tmp_path):
    """JAX lowers cuDNN's call only on real devices and with a cuDNN version, so 64 CPU devices pose as GPUs."""
    program = f"""
import sys; sys.modules["torch"] = None
import jaxrlhf.sharding
jaxrlhf.sharding.platform = lambda: "gpu"
from jax._src.cudnn import fused_attention_stablehlo
fused_attention_stablehlo.check_cudnn_version = lambda: 91200
from tests.test_accelerators import lower_llama
text = lower_llama({str(write_shape(tmp_path, LLAMA_8B))!r}, jaxrlhf.make_mesh(2, 8, 4), "cuda")
assert "fmhaScaleBiasSoftmax(" in text.replace('"', "") and "fmhaScaleBiasSoftmaxBackward" in text
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tiny.ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "64"}
    )
    assert done.returncode == 0


def test_decoding_gathers_no_weights_for_each_token():
    architecture = dataclasses.replace(
        tiny.LLAMA, vocab_size=50257, hidden_size=128, mlp_size=512, head_size=32, layers=1
    )
    params = jaxrlhf.abstract_state(architecture, tiny.config(), jaxrlhf.make_mesh(1, 4, 2)).policy
    lowered = jaxrlhf.sample.lower(
        params, tiny.prompts(), jax.random.key(0), architecture, jaxrlhf.SamplingConfig(max_new_tokens=8)
    )
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", lowered.compile().as_text(), re.M | re.S))
    bodies = re.findall(r"body=%([\w.]+)", "".join(computations.values()))

    def gathers_weights(text):
        """A weight has the hidden size and another large dimension; an activation has a few rows."""
        shapes = re.findall(r"\[([\d,]+)\]\S* all-gather", text)
        return any(
            sum(int(size) >= 32 for size in shape.split(",")) >= 2 and not shape.startswith("2,") for shape in shapes
        )

    assert gathers_weights("".join(computations.values()))
    assert any("all-reduce" in computations[body] for body in bodies)
    assert not any(gathers_weights(computations[body]) for body in bodies)


@pytest.mark.parametrize(("recompute", "bound"), [(False, 0.05), (True, 1e-6)])
def test_in_bfloat16_the_gap_on_long_responses_is_bounded_and_can_be_removed(recompute, bound):
    architecture = dataclasses.replace(tiny.LLAMA, context=300, hidden_size=64, layers=3)
    compute = {"dtype": "bfloat16", "recompute_logprobs": recompute}
    config = tiny.config(sampling={"max_new_tokens": 256, "min_new_tokens": 256}, compute=compute)
    state = tiny.state(config, architecture)
    rollout = jaxrlhf.rollout(state, tiny.prompts(), architecture, config)
    _, metrics = jaxrlhf.update(state, rollout, np.arange(8.0), architecture, config)
    print(metrics["policy/logprob_gap"])
    assert metrics["response/length"] == 256 and metrics["policy/logprob_gap"] < bound

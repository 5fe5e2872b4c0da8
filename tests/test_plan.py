import dataclasses

import jax
import pytest
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf.cli import app
from jaxrlhf.ppo.memory import estimate_memory
from jaxrlhf.sharding import abstract_mesh
from jaxrlhf.training.hardware import GB, Hardware
from tests import tiny
from tests.shapes import write_shape


def shaped(base, vocab, hidden, mlp, layers, kv_heads):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "mlp_size": mlp, "layers": layers, "kv_heads": kv_heads}
    return dataclasses.replace(base, heads=hidden // 64, head_size=64, context=2048, **sizes)


def measure(architecture, config, prompt_width, mesh=(1, 1, 1)):
    """What XLA holds, and needs besides, on each device for the two programs that `train` runs."""
    state = jaxrlhf.abstract_state(architecture, config, jaxrlhf.make_mesh(*mesh))
    prompts = jaxrlhf.Sequences(
        *(jax.ShapeDtypeStruct((config.batch.prompts, *rest), "int32") for rest in ([prompt_width], []))
    )
    rollout = jaxrlhf.rollout.lower(state, prompts, architecture, config).compile()
    update = jax.jit(lambda *inputs: jaxrlhf.update(*inputs, architecture, config), donate_argnums=0)
    update = update.lower(state, rollout.out_info, jax.ShapeDtypeStruct((config.batch.rows,), "float32")).compile()
    temporary = max(program.memory_analysis().temp_size_in_bytes for program in (rollout, update))
    return update.memory_analysis().argument_size_in_bytes, temporary


@pytest.mark.parametrize(
    ("architecture", "prompts", "tokens", "mesh", "settings"),
    [
        (shaped(tiny.GPT2, 50257, 512, 2048, 3, 8), 32, 48, (1, 1, 1), {"critic": {"kind": "separate"}}),
        (shaped(tiny.LLAMA, 16000, 384, 1024, 3, 3), 16, 200, (1, 1, 1), {"compute": {"microbatch_tokens": 4096}}),
        (shaped(tiny.LLAMA, 64000, 1024, 4096, 3, 4), 32, 128, (1, 4, 2), {}),
        (
            shaped(tiny.LLAMA, 8000, 256, 1024, 12, 2),
            16,
            120,
            (1, 1, 1),
            {"compute": {"microbatch_tokens": 4096, "remat": True}},
        ),
    ],
)
def test_the_estimate_is_within_a_fifth_of_xlas(architecture, prompts, tokens, mesh, settings):
    config = jaxrlhf.PPOConfig(sampling={"max_new_tokens": tokens}, batch={"prompts": prompts}, **settings).resolved()
    measured = measure(architecture, config, tokens, mesh)
    ratio = estimate_memory(architecture, config, tokens, abstract_mesh(mesh, "cpu")).peak / sum(measured)
    print(f"estimate / XLA = {ratio:.2f}")
    assert 0.8 < ratio < 1.2


def test_temporary_memory_does_not_grow_with_batch_by_length_by_vocabulary():
    architecture = shaped(tiny.LLAMA, 100_000, 64, 64, 1, 1)
    small, large = (
        measure(architecture, jaxrlhf.PPOConfig(sampling={"max_new_tokens": tokens}, batch={"prompts": rows}), 8)[1]
        for rows, tokens in [(16, 120), (64, 504)]
    )
    assert large < 1.25 * small < 4 * 64 * 504 * 100_000 / 10


def plan(tmp_path, name, *arguments):
    config = tiny.ROOT / "configs" / name
    model = write_shape(tmp_path, jaxrlhf.load_config(config).model)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": " a" * 200, "answer": "#### 1"}])
    overrides = [f"model={model}", "data.dataset=null", "data.subset=null", f"data.path={rows}"]
    with tiny.compilations() as compiled:
        result = CliRunner().invoke(app, ["plan", str(config), *overrides, *arguments])
    assert compiled == []
    print(result.output)
    return result


@pytest.mark.parametrize(
    ("name", "hardware"), [("tpu_v5e_8.yaml", "v5e-8"), ("tpu_v6e_32.yaml", "v6e-32"), ("gpu_8.yaml", "8xh100")]
)
def test_the_shipped_configs_fit_their_hardware(name, hardware, tmp_path):
    result = plan(tmp_path, name, "--on", hardware)
    assert result.exit_code == 0 and ": fits" in result.output and "bfloat16" in result.output


def test_what_is_left_open_is_chosen_to_fit_and_what_cannot_fit_is_said(tmp_path):
    assert "fsdp 8 x tensor 1" in plan(tmp_path, "gpu_8.yaml", "--on", "8xh200").output
    lean = plan(tmp_path, "gpu_8.yaml", "--on", "v5e-32")
    assert lean.exit_code == 0 and "remat true" in lean.output and "tensor 1" not in lean.output
    too_small = plan(tmp_path, "gpu_8.yaml", "--on", "v5e-8")
    assert too_small.exit_code == 1 and "does not fit" in too_small.output


def test_hardware_names():
    assert Hardware.named("v5p-16") == Hardware("tpu", 8, 95 * GB)
    assert Hardware.named("4x48GB") == Hardware("gpu", 4, 36 * GB)
    with pytest.raises(jaxrlhf.InputError, match="v6e-N"):
        Hardware.named("v9-8")

"""Two real processes on loopback."""

import importlib.util
import signal

import jax
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import jaxrlhf
from tests import tiny
from tests.processes import finish, start_hosts, wait_for

REWARDS = """
import os, jax

def goodness(completions, topic, trainer_state, log_metric):
    log_metric("rows_on_a_host", len(completions))
    if jax.process_index() == 1 and str(trainer_state.global_step) == os.environ.get("FAIL_AFTER"):
        raise KeyError("the judge is down")
    return [text.count("good") + 0.1 * n for text, n in zip(completions, topic)]
"""


@pytest.fixture
def settings(settings, tmp_path):
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    judge = tiny.write_model(tmp_path / "judge", tiny.hf_config("llama", ["score"]))
    return settings | {
        "rewards": [*settings["rewards"], {"model": str(judge)}],
        "mesh": {"data": 1, "fsdp": 2, "tensor": 2},
        # A large epsilon, or Adam would blow rounding up into steps of full size where a gradient is zero.
        "optimizer": {"learning_rate": 1e-2, "eps": 1e-3},
    }


def test_two_hosts_fail_together_stop_together_and_end_as_one_process_does(settings, tmp_path, monkeypatch):
    jaxrlhf.train(settings | {"steps": 6, "output_dir": tmp_path / "alone"}, say=lambda _: None)

    monkeypatch.setenv("FAIL_AFTER", "2")
    for output, status in map(finish, start_hosts(settings)):
        assert status == 2 and "reward goodness raised KeyError: 'the judge is down'" in output, output
        assert "Traceback" not in output
    monkeypatch.delenv("FAIL_AFTER")

    first, second = start_hosts(settings, "steps=9999", "output_dir=" + str(tmp_path / "stopped"))
    wait_for(first, "/9999  score")
    second.send_signal(signal.SIGTERM)
    for output, status in map(finish, (first, second)):
        assert status == 75 and "stopped by SIGTERM and saved after step" in output, output

    (output, status), (quiet, other_status) = map(finish, start_hosts(settings))
    assert (status, other_status) == (0, 0) and "Resuming after step 2 on 4" in output and "step" not in quiet, output
    exported = load_file(tmp_path / "run/model/model.safetensors")
    assert exported.keys() == load_file(tmp_path / "alone/model/model.safetensors").keys()

    # The last steps run in one process, on another mesh.
    jaxrlhf.train(settings | {"steps": 6, "mesh": {"data": 1, "fsdp": 1, "tensor": 1}}, say=lambda _: None)
    together, alone = (tiny.without_times(tmp_path / name / "metrics.jsonl") for name in ("run", "alone"))
    assert [row.pop("rows_on_a_host") for row in together + alone] == [8] * 4 + [16] * 8
    assert together == [pytest.approx(row, abs=1e-4) for row in alone]
    samples = [
        [(row["prompt"], row["completion"]) for row in tiny.read_jsonl(tmp_path / x / "samples.jsonl")]
        for x in ("run", "alone")
    ]
    assert samples[0] == samples[1]
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "alone")]
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-4), *weights)


def test_a_stop_on_one_host_before_the_first_step_ends_both(settings):
    first, second = start_hosts(settings)
    wait_for(first, "Training on")
    second.send_signal(signal.SIGTERM)
    for output, status in map(finish, (first, second)):
        assert status == 75 and "before the first step" in output, output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output_dir={}/elsewhere", "is not shared by all hosts"),
        ("model={}/missing", "missing does not exist"),
        ("seed=1", "hosts disagree: seed"),
    ],
)
def test_a_problem_of_one_host_ends_both_at_the_start(settings, tmp_path, override, message):
    for output, status in map(finish, start_hosts(settings, each=([], [override.format(tmp_path)]))):
        assert status == 2 and message in output and "Training on" not in output, output


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, []),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_ID": "1"}, []),
        ({"SLURM_STEP_NUM_TASKS": "4"}, [{"cluster_detection_method": "slurm"}]),
    ],
)
def test_only_a_real_cluster_is_looked_for(monkeypatch, environment, expected):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    jaxrlhf.connect()
    assert calls == expected
    with pytest.raises(jaxrlhf.InputError, match="together"):
        jaxrlhf.connect("127.0.0.1:1", 2)


def test_on_one_tpu_vm_a_notebook_that_has_used_jax_can_still_train(monkeypatch):
    jax.devices()  # So JAX refuses before it looks for a cluster.
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu")
    jaxrlhf.connect()
    assert not jax.distributed.is_initialized()

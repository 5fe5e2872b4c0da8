"""A run's folder loses nothing, and a resume is the same run or is refused."""

import dataclasses
import errno
import functools
import json
import os
import shutil

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxrlhf
from jaxrlhf.io import logs
from jaxrlhf.io.checksums import checksums
from tests import counting, tiny
from tests.counting import contents, run, saved_steps
from tests.processes import assert_same_run

pytestmark = pytest.mark.newest


def held_out(tmp_path, topic):
    return {"path": tiny.write_jsonl(tmp_path / "held_out.jsonl", [{"prompt": "a", "topic": topic}])}


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/*"])
def test_a_run_whose_checkpoints_are_gone_is_not_started_again(settings, tmp_path, finished, pattern):
    def failing(completions, trainer_state):
        return [1 / (finished or 3 - trainer_state.global_step)] * len(completions)

    settings["rewards"] = [{"function": failing}]
    if finished:
        run(settings)
    else:
        with pytest.raises(jaxrlhf.InputError, match="ZeroDivisionError"):
            run(settings)
    for folder in list((tmp_path / "run").glob(pattern)):
        shutil.rmtree(folder)
    before = contents(tmp_path / "run")
    with pytest.raises(jaxrlhf.InputError, match="checkpoints of the run in .* are gone"):
        run(settings)
    assert contents(tmp_path / "run") == before


def test_a_later_model_is_not_replaced_by_an_earlier_one(settings, tmp_path):
    run(settings, checkpoint={"every": 2})
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    with pytest.raises(jaxrlhf.InputError, match="already at step 4"):
        run(settings, steps=3)


def test_a_checkpoint_with_one_bit_flipped_is_refused_and_the_one_before_is_named(settings, tmp_path):
    settings["checkpoint"] = {"every": 2}
    run(settings, steps=6, output_dir=tmp_path / "whole")
    run(settings)
    item = tmp_path / "run/checkpoints/4/default"
    arrays = jax.device_get(ocp.StandardCheckpointer().restore(item))
    arrays["totals"] = (arrays["totals"].view(np.uint32) ^ (np.arange(999) == 500).astype(np.uint32)).view(np.float32)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "flipped", arrays)
    shutil.rmtree(item)
    shutil.move(tmp_path / "flipped", item)
    with pytest.raises(jaxrlhf.TrainingError, match="checkpoints/4: totals does not match its checksum.* from step 2"):
        run(settings, steps=6)
    shutil.rmtree(item.parent)
    assert "Resuming after step 2" in run(settings, steps=6)[1]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_bit_flipped_in_any_of_a_checkpoints_files_is_noticed_or_harmless(settings, tmp_path):
    whole, noticed = np.array(counting.train(settings).totals), 0
    for path, original in contents(tmp_path / "run/checkpoints/4").items():
        middle = len(original) // 2
        path.write_bytes(original[:middle] + bytes(x ^ 1 for x in original[middle:][:1]) + original[middle + 1 :])
        try:
            np.testing.assert_array_equal(counting.train(settings).totals, whole)
        except jaxrlhf.TrainingError as error:
            noticed += "damaged" in str(error)
        path.write_bytes(original)
    assert noticed >= 2


def test_checksums_see_every_bit_and_place_and_not_the_mesh():
    x = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    sharded = jax.device_put(x, NamedSharding(jaxrlhf.make_mesh(1, 4, 2), PartitionSpec("fsdp", "tensor")))
    assert checksums([sharded]) == checksums([x])
    flipped = [(x.view(np.uint32) ^ np.uint32(1 << bit) * np.eye(8, 4, -7, np.uint32)).view("f") for bit in range(32)]
    assert len(set(checksums([x, x[::-1], x[:, ::-1], *flipped]).values())) == 35


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_checkpoint_comes_before_the_evaluation_which_a_resume_makes_up(settings, tmp_path, monkeypatch, error):
    def crash(*_):
        on_disk.append(saved_steps(tmp_path))
        raise error

    on_disk = []
    settings |= {"checkpoint": {"every": 2}, "eval": {"data": held_out(tmp_path, 0), "every": 2}}
    run(settings, output_dir=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(counting.CountingJob, "evaluate", crash)
        run(settings)
    assert on_disk == [[2]] and "Resuming after step 2" in run(settings)[1]
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert ["eval/score" in row for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")] == [False, True] * 2


def test_the_best_model_is_compared_only_on_the_same_held_out_data(settings, tmp_path):
    def best_step(folder="best"):
        return json.loads((tmp_path / "run" / folder / "eval.json").read_text())["step"]

    for steps in (2, 4):
        run(settings, steps=steps, eval={"data": held_out(tmp_path, 100), "every": 2, "keep_best": True})
    assert best_step() == 2
    said = run(settings, steps=8, eval={"data": held_out(tmp_path, -100), "every": 2, "keep_best": True})
    assert (best_step(), best_step("best-step-2")) == (6, 2) and any("starts afresh" in line for line in said)


def scaled(completions, weight=1, api_key=None):
    return [weight * len(text) for text in completions]


def scaled_by(weight):
    return lambda completions: scaled(completions, weight)


@dataclasses.dataclass
class Scaled:
    weight: float

    def __call__(self, completions):
        self.calls = getattr(self, "calls", 0) + 1
        return scaled(completions, self.weight)


@pytest.mark.parametrize("make", [lambda x: functools.partial(scaled, weight=x), scaled_by, Scaled])
def test_a_reward_built_with_other_arguments_is_another_run(settings, make):
    function = make(1)
    run(settings, steps=1, rewards=[{"function": function}])
    with pytest.raises(jaxrlhf.InputError, match="rewards.0.function_arguments.weight was '1' and is now '-5'"):
        run(settings, rewards=[{"function": make(-5)}])
    for steps, same in enumerate([function, make(1)], 2):
        assert "Resuming" in run(settings, steps=steps, rewards=[{"function": same}])[1]


def test_another_kind_of_reward_or_function_under_the_same_name_is_another_run(settings, tmp_path):
    run(settings, steps=1, rewards=[{"function": scaled, "name": "judge"}])
    model = tiny.write_model(tmp_path / "judge", tiny.hf_config("gpt2", ["score"]))
    for reward, message in [
        ({"model": model}, "rewards.0.kind was 'function' and is now 'model'"),
        ({"jax_function": scaled, "name": "judge"}, "is now 'jax_function'"),
        (settings["rewards"][0] | {"name": "judge"}, "function_name was 'scaled' and is now 'goodness'"),
    ]:
        with pytest.raises(jaxrlhf.InputError, match=message):
            run(settings, rewards=[reward])


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("loss_fn", Scaled, "loss_fn"),
        ("advantage_fn", lambda x: functools.partial(scaled, weight=x), "advantage_fn"),
        ("optimizer", optax.sgd, "custom optimizer"),
        ("optimizer", lambda x: optax.adamw(optax.linear_schedule(x, 0, 9)), "custom optimizer"),
    ],
)
def test_a_resume_needs_the_runs_own_loss_advantages_and_optimiser(settings, name, make, message):
    counting.train(settings | {"steps": 1}, **{name: make(0.1)})
    for other in ({}, {name: make(0.2)}):
        with pytest.raises(jaxrlhf.InputError, match=f"holds a different run: {message}"):
            counting.train(settings, **other)
    counting.train(settings, **{name: make(0.1)})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("claim.json", '{"insurer": "x"}', "claim.json that is not a run's"),
        ("claim.json", "[" * 9999, "claim.json that is not a run's"),
        ("metrics.jsonl", "a note\n", "metrics.jsonl, line 1: this is not the record of a step"),
        ("samples.jsonl", "[1]\n", "samples.jsonl, line 1"),
    ],
)
def test_a_stray_file_or_line_is_named_and_kept(settings, tmp_path, name, text, message):
    run(settings, steps=2)
    path = tmp_path / "run" / name
    path.write_text(text + (path.read_text() if path.exists() else ""))
    before = contents(tmp_path / "run")
    with pytest.raises(jaxrlhf.InputError, match=message):
        run(settings)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        ValueError("RESOURCE_EXHAUSTED: Error writing local file: [OS error 28: ENOSPC No space left on device]"),
    ],
)
def test_a_full_disk_is_not_taken_for_device_memory(settings, tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(logs.StepLog, "write", fail)
    with pytest.raises(jaxrlhf.TrainingError, match=f"the disk is full .* {tmp_path}/run"):
        run(settings)


def test_a_run_in_which_nothing_is_scored_does_not_pass_as_a_success(settings, tmp_path):
    def silent(completions):
        return [answer] * len(completions)

    answer = None
    settings["rewards"] = [{"function": silent}]
    for steps, idle in [(2, 2), (2, 2), (50, 5)]:
        with pytest.raises(jaxrlhf.TrainingError, match=f"{idle} step.* made no update: every reward .* gave None"):
            run(settings, steps=steps)
    assert saved_steps(tmp_path)[-1] == 5 and not (tmp_path / "run/model").exists()
    answer = 1
    assert "The trained model is in" in run(settings, steps=7)[-2]


def test_the_terminal_says_once_when_a_run_collapses_or_its_critic_is_useless(settings):
    def collapsing(completions, trainer_state, log_metric):
        log_metric("policy/entropy", 3 if trainer_state.global_step < 14 else 0.1)
        log_metric("value/explained_variance", 0)
        return [0] * len(completions)

    settings["rewards"] = [{"function": collapsing}]
    run(settings, steps=12)
    said = run(settings, steps=35)
    warnings = [(said[n - 1][:7], line.split(".")[0]) for n, line in enumerate(said) if line.startswith("warning")]
    assert warnings == [("step 18", "warning: Entropy collapsed"), ("step 30", "warning: The critic explains nothing")]

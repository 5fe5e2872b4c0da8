"""Whole runs."""

import json
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import orbax.checkpoint
import pytest

import jaxrlhf
from tests import tiny

pytestmark = pytest.mark.newest


def train(settings, **changes):
    return jaxrlhf.train(settings | changes, say=lambda _: None)


def test_a_run_learns_and_leaves_its_outputs(settings):
    said, out = [], Path(settings["output_dir"])
    with tiny.compilations() as compiled:
        state = jaxrlhf.train(settings | {"steps": 25}, say=lambda line: said.append((line, len(compiled))))
    assert {count for line, count in said if line.startswith(("step", "After"))} == {said[3][1]}
    assert "prompts.jsonl, line 1, as the model reads it" in said[0][0]
    assert said[2][0].startswith("Before training") and said[-3][0].startswith("After training")

    metrics = tiny.read_jsonl(out / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, 26))
    assert set(metrics[0]) >= {
        "reward/score", "reward/goodness", "kl/sequence", "kl/coef", "policy/clip_fraction", "policy/entropy",
        "response/length", "response/finished", "time/step",
    }  # fmt: skip
    assert metrics[-1]["reward/score"] > metrics[0]["reward/score"] + 2
    assert metrics[0]["kl/sequence"] < 1e-5 and min(row["kl/sequence"] for row in metrics) >= 0
    samples = tiny.read_jsonl(out / "samples.jsonl")
    assert len(samples) == 100 and all(row["score"] == row["completion"].count("good") for row in samples)
    assert jaxrlhf.load_config(out / "config.yaml").ppo == jaxrlhf.load_config(settings).resolved().ppo
    _, exported = jaxrlhf.load_pretrained(out / "model", mesh=tiny.one_device())
    chex.assert_trees_all_equal(exported["trunk"]["layer_1"], state.policy["trunk"]["layer_1"])


def test_resuming_in_a_new_process_at_an_epochs_edge_equals_an_unbroken_run(settings, tmp_path):
    whole = train(settings, output_dir=tmp_path / "whole")
    train(settings, steps=2)
    with (tmp_path / "run/metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "lost": true}\n{"step": 4, "to')
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    done = subprocess.run(
        [sys.executable, "-m", "jaxrlhf", "train", tmp_path / "run.yaml"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Resuming after step 2" in done.stdout, done.stderr

    chex.assert_trees_all_equal(train(settings), whole)
    for log in ("metrics.jsonl", "samples.jsonl"):
        assert tiny.without_times(tmp_path / "run" / log) == tiny.without_times(tmp_path / "whole" / log)
    coefs = [row["kl/coef"] for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert coefs == pytest.approx(0.05 * (1 - 0.2 * 16 / 100) ** np.arange(4))
    chex.assert_trees_all_equal(whole.reference, jaxrlhf.load_pretrained(settings["model"], mesh=tiny.one_device())[1])


def test_a_step_can_be_profiled_and_reports_its_speed(settings, tmp_path):
    train(settings, steps=2, logging={"profile_step": 2})
    assert len(list(tmp_path.glob("run/profile/**/*.xplane.pb"))) == 1
    row = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert row["speed/tokens_per_second"] * row["time/step"] == pytest.approx(16 * row["response/length"])
    assert 0 < sum(row[f"time/{stage}"] for stage in ("sampling", "scoring", "update")) <= row["time/step"]


def test_damaged_weights_are_found_before_compiling(settings, tmp_path):
    folder = tiny.write_model(tmp_path / "damaged", tiny.hf_config("gpt2"))
    tiny.edit_json(folder / "config.json", n_layer=3)
    with tiny.compilations() as compiled, pytest.raises(jaxrlhf.InputError, match="h.2.* is missing"):
        train(settings, model=folder)
    assert compiled == []


def test_a_failing_reward_loses_no_step(settings, tmp_path):
    def flaky(completions, trainer_state):
        return [float("nan") if trainer_state.global_step == fail_at else len(text) for text in completions]

    fail_at, said = 3, []
    with pytest.raises(jaxrlhf.InputError, match="reward flaky returned nan"):
        train(settings, rewards=[{"function": flaky}])
    fail_at = None
    jaxrlhf.train(settings | {"rewards": [{"function": flaky}]}, say=said.append)
    assert said[1].startswith("Resuming after step 3")


def test_a_folder_that_is_not_this_runs_is_refused_untouched(settings, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    train(settings, steps=2)
    before = contents()
    other_data = {"path": tiny.write_jsonl(tmp_path / "other.jsonl", [{"prompt": "a"}])}
    other_model = tiny.write_model(tmp_path / "other", tiny.hf_config("gpt2", n_layer=1))
    for changes, message in [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"chat_template_arguments": {"bos_token": "a"}}, "chat_template_arguments was {}"),
        ({"data": other_data}, "data was 'sha256"),
        ({"model": other_model}, "model was 'sha256"),
        ({"steps": 1}, "already at step 2"),
        ({"output_dir": tmp_path / "run/checkpoints/2/commit_success.txt/x"}, "cannot write"),
    ]:
        with pytest.raises(jaxrlhf.InputError, match=message):
            train(settings, **changes)
    assert contents() == before
    (tmp_path / "model").mkdir()
    with pytest.raises(jaxrlhf.InputError, match="holds a model that is not this run's"):
        train(settings, output_dir=tmp_path)


def test_a_folder_in_use_is_refused(settings):
    def intrude(line):
        if line.startswith("step"):
            with pytest.raises(jaxrlhf.InputError, match="another run is using"):
                train(settings)
            refused.append(line)

    refused = []
    jaxrlhf.train(settings | {"steps": 1}, say=intrude)
    assert len(refused) == 1


def test_updates_that_stay_infinite_stop_the_run_with_the_weights_intact(settings, tmp_path):
    def infinite(predictions, *_):
        return predictions.logprobs * np.inf, {}

    said = []
    with pytest.raises(jaxrlhf.TrainingError, match="8 updates in a row"):
        jaxrlhf.train(settings, loss_fn=infinite, say=said.append)
    assert "skipped 4 update(s)" in said[-1]
    assert tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[0]["optimizer/grad_norm"] is None
    with pytest.raises(jaxrlhf.TrainingError, match="2 step.* made no update: the gradients were not finite"):
        jaxrlhf.train(settings | {"steps": 2}, loss_fn=infinite, say=said.append)
    assert not (tmp_path / "run/model").exists()
    saved = orbax.checkpoint.StandardCheckpointer().restore(tmp_path / "run/checkpoints/2/default")
    chex.assert_trees_all_equal(saved["policy"], jaxrlhf.load_pretrained(settings["model"], mesh=tiny.one_device())[1])


def test_chat_prompts_with_a_classifier_and_a_jax_reward_on_a_mesh(settings, tmp_path):
    def length(rollout):
        return rollout.mask.sum(-1)

    chats = [{"prompt": [{"role": "user", "content": word}]} for word in "abcd"]
    judge = tiny.write_model(tmp_path / "judge", tiny.hf_config("distilbert", ["no", "yes"]), template=None)
    rewards = [{"model": judge, "label": "yes"}, {"jax_function": length, "weight": -0.5}]
    data = {"path": tiny.write_jsonl(tmp_path / "chats.jsonl", chats)}
    state = train(settings, steps=2, data=data, rewards=rewards, mesh={"data": 2, "tensor": 2})
    assert len(jax.tree.leaves(state.policy)[0].devices()) == 8
    for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl"):
        assert row["reward/length"] == row["response/length"] and 0 < row["reward/judge/probability"] < 1
        assert row["reward/score"] == pytest.approx(row["reward/judge"] - 0.5 * row["reward/length"], abs=1e-5)

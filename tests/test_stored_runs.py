"""Folders that version 0.1.0 wrote, in format 1.

The archive holds four runs after two of their four steps, their inputs, and the metrics of the same runs unbroken.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import jaxrlhf
from tests import tiny

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    with tarfile.open(tiny.ROOT / "tests/stored/format_1.tar.gz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def train(config, *overrides):
    said = []
    jaxrlhf.train(jaxrlhf.load_config(config, overrides), say=said.append)
    return said


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_a_run_goes_on_with_the_defaults_that_it_began_with(name):
    assert "Resuming after step 2" in train(f"{name}.yaml", "steps=3", "eval.every=2")[1]
    assert "Resuming after step 3" in train(f"{name}.yaml")[1]
    ours, theirs = tiny.without_times(Path(name, "metrics.jsonl")), tiny.without_times(Path(f"{name}_unbroken.jsonl"))
    # An evaluation now draws in other batches, and the parts of the loss are averaged as their total is.
    changed = ("eval/", "loss/policy", "loss/kl") if name == "grpo" else "eval/"
    for row, expected in zip(ours, theirs, strict=True):
        expected = {key: value for key, value in expected.items() if not key.startswith(changed)}
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert json.loads(Path(name, "run.json").read_text())["format"] == 2
    assert not list(Path(name).glob("best-*"))
    assert not [path for path in Path(name).rglob("*") if path.is_file() and b"not-a-real-key" in path.read_bytes()]


@pytest.mark.parametrize(("name", "command"), [("sft", "sft"), ("reward", "train_reward_model")])
def test_a_supervised_run_goes_on(name, command):
    said = []
    getattr(jaxrlhf, command)(f"{name}.yaml", say=said.append)
    ours, theirs = tiny.without_times(Path(name, "metrics.jsonl")), tiny.without_times(Path(f"{name}_unbroken.jsonl"))
    assert "Resuming after step 2" in said[1] and ours == [pytest.approx(row, abs=1e-5) for row in theirs]


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_its_own_config_still_resumes_it(name, tmp_path):
    stored = Path(name, "config.yaml")
    stored.write_text(stored.read_text().replace("/tmp/example", str(tmp_path)))
    assert "Resuming after step 2" in train(stored)[1]


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        ("ppo.yaml", "algorithm.lam=1", "algorithm.lam was 0.95 and is now 1"),
        ("ppo.yaml", "kl.coef=0.02", "kl.coef was 0.05 and is now 0.02"),
        ("ppo.yaml", "critic.clip=null", "critic.clip was 0.2 and is now None"),
        ("ppo.yaml", "critic.fit=least_squares", "critic.fit was 'gradient'"),
        ("ppo.yaml", "rewards.1.append_eos=true", "append_eos was False"),
        ("ppo.yaml", "rewards.1={function: rewards.py:goodness, name: judge, arguments: {api_key: a}}", "model.judge"),
        ("grpo.yaml", "batch.samples_per_prompt=8", "samples_per_prompt was 64 and is now 8"),
    ],
)
def test_asking_for_a_new_default_is_a_change(config, override, message):
    with pytest.raises(jaxrlhf.InputError, match=message):
        train(config, override)


def test_it_is_protected_and_its_report_shows_no_secret():
    report = Path(jaxrlhf.write_report(["ppo", "grpo"])).read_text()
    assert "algorithm.name" in report and "not-a-real-key" not in report
    shutil.rmtree("ppo/checkpoints")
    with pytest.raises(jaxrlhf.InputError, match="are gone"):
        train("ppo.yaml")

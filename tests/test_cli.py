"""The config file, overrides, and what bad input looks like on the command line."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxrlhf import load_config
from jaxrlhf.cli import app
from tests import tiny

pytestmark = pytest.mark.newest

CONTRACT = """\
model: distilbert/distilgpt2        # hub id or folder
output_dir: runs/sentiment
seed: 0
steps: 40
data: {path: prompts.jsonl}
rewards:
  - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
  - {function: my_rewards.py:brevity, weight: 0.1}
sampling: {max_new_tokens: 12, min_new_tokens: 0, temperature: 1.0, top_k: null, top_p: null}
batch: {prompts: 16, samples_per_prompt: 1, epochs: 1, minibatches: 1}
algorithm: {name: ppo, gamma: 1.0, lam: 0.95}
critic: {kind: shared}
kl: {coef: 0.2, target: null, placement: reward}
optimizer: {learning_rate: 5e-5}
mesh: {data: 1, fsdp: 1, tensor: 1}
checkpoint: {every: 50}
"""


def test_paths_in_a_file_follow_the_file_and_others_the_working_directory(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(CONTRACT)
    config = load_config(path)
    assert (config.model, config.optimizer.learning_rate) == ("distilbert/distilgpt2", 5e-5)
    assert (config.data.path, config.output_dir) == (tmp_path / "prompts.jsonl", str(Path.cwd() / "runs/sentiment"))
    assert config.rewards[1].function == f"{tmp_path}/my_rewards.py:brevity"
    changed = load_config(path, ["data.path=other.jsonl", "rewards.1.weight=2", "unfinished.score=-1", "kl.target=6"])
    assert changed.data.path == Path.cwd() / "other.jsonl"
    assert (changed.rewards[1].weight, changed.unfinished.score, changed.kl.target) == (2, -1, 6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same_config(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(CONTRACT)
    (tmp_path / "saved.yaml").write_text(CONTRACT, encoding, newline="\r\n")
    assert load_config(tmp_path / "saved.yaml") == load_config(tmp_path / "clean.yaml")


def refusal(*arguments):
    with tiny.compilations() as compiled:
        result = CliRunner().invoke(app, ["train", *map(str, arguments)])
    assert result.exit_code == 2 and compiled == []
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sampling.temprature=1", "unknown setting sampling.temprature; did you mean temperature?"),
        ("rewards.0.wieght=1", "unknown setting rewards.0.wieght; did you mean weight?"),
        ("sampling.temperature=0", "sampling.temperature: input should be greater than 0 (got 0)"),
        ("kl.coef=.nan", "kl.coef: input should be"),
        ("steps=true", "steps: this is not a true-or-false setting"),
        ("kl=0.1", "kl: expected a group"),
        ("rewards.3.weight=1", "no such setting"),
        ("rewards=[]", "rewards: "),
        ("rewards.0.model=x", "exactly one of"),
        ("steps", "must be written key=value"),
        ("sampling.min_new_tokens=7", "above max_new_tokens"),
        ("kl.estimator=k3", "wrong gradient in the reward"),
        ("kl.placement=loss kl.estimator=k1", "ignores the reference"),
        ("critic.per=prompt algorithm.lam=0.9", "would bias"),
        ("optimizer.schedule=cosine", "decay_steps"),
        ("batch.minibatches=3", "16 responses (prompts x samples_per_prompt) do not divide into 3 minibatches"),
        ("batch.minibatches=4 mesh.fsdp=8", "on each of 8 devices"),
        ("mesh.data=16", "does not fit the 8 device(s)"),
        ("data.path=missing.jsonl", "missing.jsonl: No such file"),
        ("model=./missing", "missing does not exist"),
        ("sampling.max_new_tokens=62", "line 1: the prompt's 3 tokens and sampling.max_new_tokens (62) exceed"),
        ('data.path="\\e[2Jgone"', "\\x1b[2Jgone"),
    ],
)
def test_bad_input_gets_one_line_before_any_compilation(settings, tmp_path, overrides, message):
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    assert message in refusal(tmp_path / "run.yaml", *overrides.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the config"),
        ("", "must hold settings"),
        ("steps: 1\nsteps: 2\n", "line 2: not valid YAML: found duplicate key"),
        ("model: !!python/object/apply:print [hello]\n", "not valid YAML"),
        ("model: x\n", "the setting output_dir is required"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, text, message):
    if text is not None:
        (tmp_path / "run.yaml").write_text(text)
    assert message in refusal(tmp_path / "run.yaml")

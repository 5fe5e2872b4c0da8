"""Secrets reach the reward function, and nothing else."""

import functools
import json
import os

import pytest
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf.cli import app
from jaxrlhf.redaction import expand, redact
from tests.counting import contents, run

pytestmark = pytest.mark.newest

SECRET = "plain-9f8e7d6c5b4a"


@pytest.mark.parametrize(
    "arguments",
    [
        lambda key: {"api_key": key},
        lambda key: {"client": {"headers": {"X-Api-Key": key}}, "token": key},
        lambda key: {"url": f"https://user:{key}@judge.example/v1"},
        lambda key: {"anything": "Bearer ${JUDGE}"},
    ],
)
def test_a_secret_is_stored_nowhere_and_a_new_one_does_not_block_a_resume(settings, tmp_path, monkeypatch, arguments):
    received = []

    def judge(completions, log_extra, **given):
        received.append(repr(given))
        log_extra("request", [repr(given)] * 3)
        return [1] * len(completions)

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setattr("sys.argv", ["jaxrlhf", f"rewards.0.arguments.api_key={SECRET}"])
    run(settings, steps=1, output_dir=tmp_path / "other")
    said = []
    for steps, key in enumerate([f"{SECRET}-old", f"{SECRET}-new"], 1):
        monkeypatch.setenv("JUDGE", key)
        rewards = [{"function": judge, "arguments": arguments(key)}]
        said += run(settings, steps=steps, rewards=rewards, logging={"wandb": "tests" if steps == 2 else None})
        assert key in received[-1]
    jaxrlhf.write_report([tmp_path / "run", tmp_path / "other"], tmp_path / "run/both.html")
    assert any("Resuming" in line for line in said) and SECRET not in "".join(said)
    assert [path for path, content in contents(tmp_path / "run").items() if SECRET.encode() in content] == []
    assert ("Bearer ${JUDGE}" in (tmp_path / "run/config.yaml").read_text()) == ("anything" in arguments(""))
    assert SECRET not in repr(jaxrlhf.load_config(settings | {"rewards": rewards}))


def refused(completions, api_key=None):
    raise PermissionError(f"401 for {api_key or os.environ['JUDGE_API_KEY']}")


@pytest.mark.parametrize(
    "reward",
    [
        {"function": refused, "arguments": {"api_key": f"{SECRET}-1"}},
        {"function": functools.partial(refused, api_key=f"{SECRET}-2")},
        {"function": refused},
    ],
)
def test_a_rewards_error_does_not_repeat_its_secret(settings, tmp_path, monkeypatch, reward):
    monkeypatch.setenv("JUDGE_API_KEY", f"{SECRET}-3")
    with pytest.raises(jaxrlhf.InputError, match=r"401 for \[hidden\]") as caught:
        run(settings, rewards=[reward])
    assert caught.value.__cause__ is None and caught.value.__suppress_context__
    assert SECRET not in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize(
    "override",
    [
        f"rewards={{function: a.py:b, arguments: {{api_key: {SECRET}}}}}",
        f"rewards.0.arguments={SECRET}",
        f"rewards.0.arguments={{api_key: {SECRET}, api_key: {SECRET}}}",
        f"rewards.0.arguments.api_key=*{SECRET}",
        f"rewards.0.arguments.api_key=!{SECRET} a",
        f"rewards.0.arguments.api_key:{SECRET}",
        SECRET,
    ],
)
def test_a_mistake_in_the_settings_does_not_repeat_it(settings, tmp_path, override):
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    result = CliRunner().invoke(app, ["train", str(tmp_path / "run.yaml"), override])
    assert result.exit_code == 2 and "error" in result.output and SECRET not in result.output


def test_an_argument_that_is_not_json_is_stored_as_its_type(settings, tmp_path):
    rewards = [{"function": lambda completions, client: [1] * len(completions), "arguments": {"client": object()}}]
    run(settings, steps=1, rewards=rewards)
    assert "client: object" in (tmp_path / "run/config.yaml").read_text()


def test_ordinary_arguments_are_not_taken_for_secrets():
    ordinary = {
        "key": "answer",
        "answer_key": "ground_truth",
        "stop_token": "<|im_end|>",
        "max_tokens": 9,
        "author": "x",
    }
    assert redact(ordinary) == ordinary


def test_references_to_the_environment(monkeypatch):
    monkeypatch.setenv("JUDGE", "a")
    assert expand({"x": ["${JUDGE}b", "$${JUDGE}", "${question}", r"\d$"]}) == {
        "x": ["ab", "${JUDGE}", "${question}", r"\d$"]
    }
    with pytest.raises(jaxrlhf.InputError, match="variable UNSET_NAME is not set"):
        expand({"x": "${UNSET_NAME}"})

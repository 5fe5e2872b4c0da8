"""The manual agrees with the product."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxrlhf.cli import app
from jaxrlhf.io.prompts import is_chat
from jaxrlhf.report.runs import read_run
from tests import tiny
from tests.chatting import assistant, system, user

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == runpy.run_path(str(ROOT / "docs/write_configuration.py"))[
        "page"
    ]()


def test_the_api_page_runs(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("docs/api.md", "python")).replace("distilbert/distilgpt2", str(model_folder)), names)
    assert names["state"].step == 4 and "policy/logprob" in names["metrics"]
    assert (tmp_path / "tuned/model.safetensors").exists()


def commands(page):
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    return [words[1:] for words in lines if words[0] == "jaxrlhf"]


@pytest.fixture
def run(tmp_path, monkeypatch, model_folder):
    """Runs a command for two short steps. A folder takes the place of each hub id."""
    monkeypatch.chdir(tmp_path)
    for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "my-sft-model"):
        shutil.copytree(model_folder, name)
    judge = tiny.hf_config("distilbert", ["NEGATIVE", "POSITIVE"])
    tiny.write_model(tmp_path / "distilbert/distilbert-base-uncased-finetuned-sst-2-english", judge)
    tiny.write_model(tmp_path / "my-reward-model", tiny.hf_config("gpt2", ["score"]))
    for name in ("prompts", "held_out"):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": word} for word in tiny.WORDS])

    def invoke(command, *arguments):
        small = ["steps=2", "sampling.max_new_tokens=12", "mesh={data: 1, fsdp: 1, tensor: 1}"]
        result = CliRunner().invoke(app, [command, *arguments, *small * (command in ("train", "eval", "preview"))])
        assert result.exit_code == 0, (command, arguments, result.output)

    return invoke


def test_the_commands_of_the_readme_and_of_the_page_on_runs(run, tmp_path):
    Path("config.yaml").write_text(blocks("README.md", "yaml")[0])
    Path("my_rewards.py").write_text(blocks("README.md", "python")[0])
    for words in commands("README.md") + commands("docs/runs.md"):
        run(*words)
    assert "kl.coef" in Path("both.html").read_text() and json.loads(Path("result.json").read_text())["prompts"] == 20
    first = tiny.read_jsonl(tmp_path / "runs/brief/metrics.jsonl")[0]
    assert first["reward/score"] == pytest.approx(-first["response/length"] / 10)


def test_the_config_for_trls_users_runs_and_the_names_on_their_page_exist(run, tmp_path):
    Path("ppo.yaml").write_text(blocks("docs/from-trl.md", "yaml")[0])
    run("train", "ppo.yaml")
    rows = [line.split("|") for line in (ROOT / "docs/from-trl.md").read_text().splitlines() if line.startswith("| ")]
    names = {name for row in rows for name in re.findall(r"`([a-z_./]+)`", row[-2])}
    known = {*read_run(str(tmp_path / "runs/ppo")).settings, *tiny.read_jsonl(tmp_path / "runs/ppo/metrics.jsonl")[0]}
    assert len(names) > 40 and names - known == {"mesh", "rewards", "chat_template_arguments", "reward/equal_groups"}


def test_the_row_and_the_function_on_the_page_on_rewards_fit_each_other():
    row, names = json.loads(blocks("docs/rewards.md", "json")[0]), {}
    exec(blocks("docs/rewards.md", "python")[0], names)
    replies = [[{"role": "assistant", "content": text}] for text in ("It is 4.", "Five")]
    assert is_chat(row["prompt"]) and names["correct"](completions=replies, answer=[row["answer"]] * 2) == [1, 0]


@pytest.mark.hub
def test_the_preview_on_the_page_on_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    messages = [system("Be brief."), user("What is 2 + 2?"), assistant("It is 4.")]
    tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages, "source": "web"}])
    config = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "output_dir": "run", "steps": 1}
    Path("config.yaml").write_text(json.dumps(config | {"data": {"path": "chats.jsonl"}}))
    result = CliRunner().invoke(app, commands("docs/data.md")[0])
    assert result.stdout.replace(f"{tmp_path}/", "") == blocks("docs/data.md", "text")[0]


def test_the_benchmarks_command_prints_its_table():
    command = [sys.executable, "-m", "benchmarks.compare", "groups", "--no-peer", "--shape=tiny", "--steps=3"]
    table = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert table.splitlines()[0] in (ROOT / "docs/benchmarks.md").read_text() and "| groups | jaxrlhf |" in table


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

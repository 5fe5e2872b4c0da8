"""`jaxrlhf preview`, and the first example that every command shows."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf import InputError
from jaxrlhf.cli import app
from tests import tiny
from tests.chatting import assistant, user

pytestmark = pytest.mark.newest


@pytest.fixture
def config(model_folder, tmp_path, monkeypatch):
    """Its model has no weights."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def config(rows, **settings):
        tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return {"model": "model", "output_dir": "run", "steps": 1, "data": {"path": "rows.jsonl"}} | settings

    return config


def test_demonstrations_with_their_lengths_and_all_that_is_left_out(config, tmp_path):
    rows = [
        {"messages": [user("a"), assistant("b c"), user("d"), assistant("e")], "source": "web"},
        {"messages": [user("a"), assistant("")]},
        {"messages": [user("a"), assistant("b" + " b" * 70)]},
        {"messages": [user("a"), assistant("good"), user("bad")]},
    ]
    (tmp_path / "sft.yaml").write_text(json.dumps(config(rows)))
    with tiny.compilations() as compiled:
        result = CliRunner().invoke(app, ["preview", "sft.yaml", "--row", "1", "--row", "4"])
    assert result.output.replace(f"{tmp_path}/", "").splitlines() == [
        "rows.jsonl, line 1, as the model reads it. ⟦ ⟧ mark the trained tokens.",
        "  | <s> user a</s> assistant⟦ b c</s>⟧ user d</s> assistant⟦ e</s>⟧",
        "rows.jsonl, line 4, as the model reads it. ⟦ ⟧ mark the trained tokens.",
        "  | <s> user a</s> assistant⟦ good</s>⟧",
        "`sft` can use 2 of 4 row(s).",
        "Tokens in a text: least 7, median 14, 99th percentile 77, most 77; 98 in all. The limit is 64.",
        "Trained tokens in a text: least 2, median 5, 99th percentile 72, most 72; 79 in all.",
        "Left out 1 row(s) of rows.jsonl that are too long.",
        "Left out 1 bad row(s). The first is rows.jsonl, line 2: message 2 is an empty reply.",
        "rows.jsonl has 1 row(s) with messages after the last trained reply, which teach nothing.",
        "Columns of rows.jsonl that are not used: source.",
        "A run would stop at the first bad row, unless data.bad_rows is drop.",
        "A run would stop at the first row that is too long, unless data.too_long is drop.",
    ]
    assert result.exit_code == 0 and compiled == [] and not (tmp_path / "run").exists()


def test_pairs_are_told_by_their_columns(config):
    lines = jaxrlhf.preview(config([{"prompt": "a", "chosen": "good", "rejected": "bad"}])).splitlines()
    assert lines[1:6] == [
        "Chosen:",
        "  | <s> user a</s> assistant good⟦</s>⟧",
        "Rejected:",
        "  | <s> user a</s> assistant bad⟦</s>⟧",
        "`reward` can use 1 of 1 row(s).",
    ]


def test_prompts_name_the_columns_that_no_reward_reads(config, tmp_path):
    def reward(completions, answer):
        return [0.0] * len(completions)

    rows = [{"prompt": "a b", "answer": 1, "id": 1}, {"prompt": "c", "answer": 2, "id": 2}]
    settings = config(rows, rewards=[{"function": reward}], sampling={"max_new_tokens": 4})
    assert jaxrlhf.preview(settings, rows=[2]).replace(f"{tmp_path}/", "").splitlines() == [
        "rows.jsonl, line 2, as the model reads it. Its response follows at ⟦...⟧.",
        "  | <s> c⟦...⟧",
        "The prompts are raw text. With data.chat=true they would go through the model's chat template.",
        "`train` can use 2 row(s).",
        "Tokens in a prompt: least 2, median 2, 99th percentile 3, most 3; 5 in all.",
        "Columns of rows.jsonl that are not used: id.",
    ]
    assert "  | <s> user a b</s> assistant⟦...⟧\n" in jaxrlhf.preview(settings, ["data.chat=true"])
    with pytest.raises(InputError, match="rows.jsonl has no row at line 3"):
        jaxrlhf.preview(settings, rows=[3])


def test_a_columns_name_cannot_control_the_terminal(config):
    assert "\x1b" not in jaxrlhf.preview(config([{"text": "a", "\x1b[2Jnote": 1}]))

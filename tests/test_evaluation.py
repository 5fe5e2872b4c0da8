"""Evaluation during a run, `jaxrlhf eval`, and the shipped recipes on stand-ins."""

import json
import shutil

import jax
import numpy as np
import pytest
import scipy.stats
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf.cli import app
from jaxrlhf.training.comparison import paired
from jaxrlhf.training.evaluation import Answers
from jaxrlhf.training.record import trained_model
from tests import tiny


def train(settings, **changes):
    return jaxrlhf.train(settings | changes, say=lambda _: None)


@pytest.fixture
def held_out(tmp_path):
    rows = [
        {"prompt": f"{a} {b}", "topic": 100 + 4 * i + j} for i, a in enumerate("abcde") for j, b in enumerate("fghi")
    ]
    return {"path": str(tiny.write_jsonl(tmp_path / "held_out.jsonl", rows))}


def test_evaluation_counts_each_prompt_once_changes_no_training_and_keeps_the_best(settings, held_out, tmp_path):
    def topic_and_luck(topic, trainer_state):
        return [x + (trainer_state.global_step == 2) for x in topic]

    settings["rewards"].append({"function": topic_and_luck, "weight": 100})
    train(settings, steps=2, output_dir=tmp_path / "plain")
    train(
        settings,
        eval={"data": held_out, "every": 2, "keep_best": True, "sampling": {"greedy": True, "max_new_tokens": 3}},
    )
    rows = tiny.without_times(tmp_path / "run/metrics.jsonl")
    assert [row.get("eval/reward/topic_and_luck") for row in rows] == [None, 110.5, None, 109.5]
    assert rows[3]["eval/length"] <= 3 and rows[3]["eval/kl"] > 0
    assert [{k: x for k, x in row.items() if "eval" not in k} for row in rows[:2]] == tiny.without_times(
        tmp_path / "plain/metrics.jsonl"
    )
    assert (tmp_path / "run/best/model/model.safetensors").read_bytes() == (
        tmp_path / "plain/model/model.safetensors"
    ).read_bytes()


@pytest.mark.oracle
def test_eval_compares_a_runs_result_with_its_start(settings, held_out, tmp_path):
    from tests import oracle

    text = {
        "path": str(tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": "a b c " * 9}, {"text": ""}])),
        "rows": 2,
        "tokens": 8,
    }
    settings |= {
        "eval": {"data": held_out},
        "steps": 15,
        "algorithm": {"name": "grpo", "pretraining_coef": 0.05},
        "pretraining": text,
    }
    train(settings)
    last = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    command = CliRunner().invoke(app, ["eval", str(tmp_path / "run.yaml"), "--output", str(tmp_path / "result.json")])
    result = json.loads((tmp_path / "result.json").read_text())
    assert command.exit_code == 0 and "95% interval" in command.output and last["loss/pretraining"] > 0
    assert f"{held_out['path']}, line 1, as the model reads it" in command.stderr
    assert result["prompts"] == 20 and result["win_rate_interval"][0] > 0.5 and result["baseline"]["kl"] < 1e-5
    assert [result["model"][name] for name in ("score", "kl")] == pytest.approx(
        [last["eval/score"], last["eval/kl"]], rel=1e-4
    )

    other = tiny.write_model(tmp_path / "other", tiny.hf_config("llama"))
    greedy = jaxrlhf.evaluate(settings | {"eval": {"data": held_out, "sampling": {"greedy": True}}}, baseline=other)
    assert np.isnan(greedy["model"]["kl"])
    theirs, sample = oracle.load(other), greedy["samples"][7]
    ids = theirs.generate(
        oracle.torch.tensor([[tiny.BOS, *tiny.ids(sample["prompt"])]]), do_sample=False, max_new_tokens=6
    )
    assert tiny.tokenizer().decode(ids[0], skip_special_tokens=True) == sample["prompt"] + sample["baseline"]


def test_the_intervals_are_scipys():
    model, baseline = np.array([3, 1, 4, 1, 5, 9, 2, 6, np.nan]), np.array([2, 7, 1, 8, 2, 8, 1, 3, 0])
    result = paired(*(Answers([], scores, None, None, None, {}) for scores in (model, baseline)))
    assert (result["prompts"], result["win_rate"]) == (8, 0.75)
    assert result["win_rate_interval"] == pytest.approx(
        tuple(scipy.stats.binomtest(6, 8).proportion_ci(method="wilson"))
    )
    assert result["score_gain_interval"] == pytest.approx(
        tuple(scipy.stats.ttest_rel(model[:8], baseline[:8]).confidence_interval())
    )
    assert paired(*[Answers([], baseline, None, None, None, {})] * 2)["win_rate"] == 0.5


def run_recipe(name, tmp_path, *overrides):
    common = [
        f"output_dir={tmp_path / 'run'}",
        "steps=2",
        "batch.prompts=8",
        "sampling.max_new_tokens=8",
        "mesh={data: 1, fsdp: 1, tensor: 1}",
    ]
    state = jaxrlhf.train(jaxrlhf.load_config(tiny.ROOT / "configs" / name, [*common, *overrides]), say=lambda _: None)
    return state, tiny.read_jsonl(tmp_path / "run/metrics.jsonl"), tiny.read_jsonl(tmp_path / "run/samples.jsonl")


def test_the_gsm8k_recipe_on_a_stand_in(tmp_path):
    (tmp_path / "gsm8k/main").mkdir(parents=True)
    for split in ("train", "test"):
        rows = [
            {"question": f"What is {n} and {n}?", "answer": f"{n} + {n} = <<{n}+{n}={2 * n}>>{2 * n}\n#### {2 * n:,}"}
            for n in (3, 700)
        ]
        tiny.write_jsonl(tmp_path / f"gsm8k/main/{split}.jsonl", rows)
    (tmp_path / "gsm8k/README.md").write_text("---\nconfigs:\n- {config_name: main, data_dir: main}\n---\n")
    model = tiny.write_model(tmp_path / "model", tiny.hf_config("llama"))
    _, metrics, samples = run_recipe(
        "gsm8k.yaml", tmp_path, f"model={model}", *(f"{x}data.dataset={tmp_path / 'gsm8k'}" for x in ("", "eval."))
    )
    assert metrics[-1]["optimizer/updates"] == 4 and metrics[-1]["eval/reward/numeric_answer"] == 0
    assert samples[0]["prompt"][0]["content"].endswith("?\nThink step by step, then give the final number after ####.")


def test_the_tldr_recipe_on_stand_ins(tmp_path):
    (tmp_path / "tldr").mkdir()
    tiny.write_jsonl(
        tmp_path / "tldr/train.jsonl",
        [
            {"prompt": f"SUBREDDIT: r/a\n\nTITLE: b\n\nPOST:{' c' * n}\n\nTL;DR:", "completion": " d"}
            for n in (2, 5, 99)
        ],
    )
    policy, reward = (
        tiny.write_model(tmp_path / str(x), tiny.hf_config("gpt_neox", x, num_attention_heads=2), template=None)
        for x in (None, "s")
    )
    state, metrics, _ = run_recipe(
        "tldr.yaml",
        tmp_path,
        f"model={policy}",
        f"rewards.0.model={reward}",
        f"critic.model={reward}",
        f"data.dataset={tmp_path / 'tldr'}",
    )
    assert (
        state.critic_architecture.labels == ("s",)
        and metrics[0]["value/mean"] != 0
        and metrics[-1]["optimizer/updates"] == 4
    )


def test_the_translation_recipe_has_no_negative_kl_and_trains_on_nothing_after_eos(model_folder, tmp_path):
    seen = []

    def watched_loss(predictions, targets, *rest):
        jax.debug.callback(lambda *arrays: seen.append(arrays), targets.tokens, targets.mask)
        return jaxrlhf.ppo_loss(predictions, targets, *rest)

    model, params = jaxrlhf.load_pretrained(model_folder, mesh=tiny.one_device())
    params["trunk"]["norm"]["bias"] += 2 * params["trunk"]["tokens"]["embedding"][tiny.EOS]  # So that it often stops.
    jaxrlhf.save_pretrained(tmp_path / "policy", model, params)
    overrides = [
        f"model={tmp_path / 'policy'}",
        f"output_dir={tmp_path}",
        "steps=8",
        "optimizer.learning_rate=0.01",
        "mesh={data: 1, fsdp: 1, tensor: 1}",
    ]
    jaxrlhf.train(
        jaxrlhf.load_config(tiny.ROOT / "configs/translation.yaml", overrides), loss_fn=watched_loss, say=lambda _: None
    )
    metrics = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert (
        min(row["kl/sequence"] for row in metrics) >= 0
        and metrics[-1]["kl/sequence"] > 0.1
        and metrics[0]["reward/chrf"] > 0
    )
    trained = [
        row[mask].tolist()
        for tokens, masks in seen
        for row, mask in zip(np.asarray(tokens), np.asarray(masks), strict=True)
    ]
    assert sum(row[-1] == tiny.EOS for row in trained) > 5
    assert all(tiny.EOS not in row[:-1] and (row[-1] == tiny.EOS or len(row) == 20) for row in trained)


def test_evaluation_samples_and_scores_only_the_held_out_prompts(settings, tmp_path):
    def counted(completions, topic):
        calls.append(len(completions))
        return topic

    def rows_sampled(rollout):
        sampled.append(len(rollout.finished))
        return rollout.finished * 1.0

    calls, sampled = [], []
    rewards = [{"function": counted}, {"jax_function": rows_sampled}]
    train(settings, steps=1, rewards=rewards, eval={"holdout": 2})
    assert calls == sampled == [16, 2]


def test_eval_refuses_training_prompts_and_replaces_only_its_own_result(settings, tmp_path):
    def command(*arguments):
        return CliRunner().invoke(app, ["eval", str(tmp_path / "run.yaml"), *map(str, arguments)])

    train(settings, steps=1, eval={"holdout": 2})
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    assert "held out 2 rows, so eval.holdout=8" in command("eval.holdout=8").stderr
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"prompt": word} for word in "abcde"])
    assert "the data has changed" in command("eval.holdout=2", f"data.path={other}").stderr
    for path in (tmp_path / "run.yaml", tmp_path / "prompts.jsonl", tmp_path / "run/metrics.jsonl"):
        before = path.read_bytes()
        assert "is not the result of an evaluation" in command("eval.holdout=2", "--output", path).stderr
        assert path.read_bytes() == before
    assert [command("eval.holdout=2", "--output", tmp_path / "result.json").exit_code for _ in range(2)] == [0, 0]


def test_eval_and_generate_take_a_run_that_has_only_an_adapter(settings, held_out, tmp_path):
    settings |= {"eval": {"data": held_out, "keep_best": True}, "lora": {"rank": 2}, "algorithm": {"name": "grpo"}}
    train(settings, steps=1)
    train(settings, lora={"rank": 2, "merge": False})
    run = tmp_path / "run"
    assert (run / "model").exists() and trained_model(run) == str(run / "adapter")
    assert trained_model(run / "best").startswith(str(run / "best/"))

    result, last = jaxrlhf.evaluate(settings), tiny.read_jsonl(run / "metrics.jsonl")[-1]
    assert result["model"]["name"] == str(run / "adapter") and last["eval/kl"] > 1e-3
    assert result["model"]["kl"] == pytest.approx(last["eval/kl"], rel=1e-3)
    shown = []
    for name in (run, run / "adapter", run / "best"):  # The run's prompts were raw, though the model has a template.
        jaxrlhf.generate(name, ["the film"], max_new_tokens=1, say=shown.append)
    assert shown == ["The model reads:\n  | <s> the film⟦...⟧"] * 3
    for name in ("model", "adapter"):
        shutil.rmtree(run / name)
    with pytest.raises(jaxrlhf.InputError, match="holds no trained model yet"):
        jaxrlhf.evaluate(settings)

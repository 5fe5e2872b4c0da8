"""`sft` and `reward`."""

import json
import re
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxrlhf
from jaxrlhf import Example, InputError
from jaxrlhf.cli import app
from jaxrlhf.learning.config import LearningConfig
from jaxrlhf.rewards.inputs import InputEncoder
from jaxrlhf.supervised import packed_means
from tests import tiny
from tests.chatting import reader
from tests.processes import assert_same_run
from tests.rewarding import batch, classifier

pytestmark = pytest.mark.newest


def chat(*contents, first=0):
    return [{"role": ("user", "assistant")[(first + i) % 2], "content": text} for i, text in enumerate(contents)]


def trained_text(model, **row):
    """Each text, with the tokens that are trained on in capitals."""
    texts = []
    for ids, trained in reader(model, [row]).texts(0):
        words = [token.lstrip("▁") for token in model.tokenizer.convert_ids_to_tokens(ids)]
        texts.append(" ".join(word.upper() if on else word for word, on in zip(words, trained, strict=True)))
    return texts


def test_only_completions_and_assistant_turns_are_trained_on_with_their_stop(model_folder):
    model = jaxrlhf.open_pretrained(model_folder)
    assert trained_text(model, text="a b") == ["<s> A B </S>"]
    assert trained_text(model, prompt="a b", completion=" c") == ["<s> a b C </S>"]
    turns = "<s> user a </s> assistant {} user c </s> assistant D </S>"
    assert trained_text(model, messages=chat("a", "b", "c", "d")) == [turns.format("B </S>")]
    assert trained_text(model, prompt=chat("a", "b", "c"), completion=chat("d", first=1)) == [turns.format("b </s>")]
    with pytest.raises(InputError, match="no reply from the assistant"):
        trained_text(model, messages=chat("a"))


def test_a_template_that_rewrites_earlier_turns_gives_a_text_for_each(model_folder):
    forgetful = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else 'k' }}")
    texts = trained_text(
        jaxrlhf.open_pretrained(model_folder, chat_template=forgetful), messages=chat("a", "b", "c", "d")
    )
    assert texts == [
        "<s> user a </s> assistant B </S>",
        "<s> user a </s> assistant k </s> user c </s> assistant D </S>",
    ]


TEXTS = [[5, 6, 7, 8, 2], [9, 2], [10, 11, 12, 13, 14, 15, 2], [3, 4, 2]]


@pytest.mark.oracle
@pytest.mark.parametrize("pairs", [False, True])
def test_losses_and_gradients_are_pytorchs(pairs, tmp_path):
    from tests import oracle

    torch = oracle.torch
    source = oracle.write_checkpoint(tmp_path / "source", tiny.hf_config("gpt2", ["score"] if pairs else None))
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    theirs = oracle.load(source, pairs).requires_grad_()
    ids = torch.tensor([text + [tiny.PAD] * (7 - len(text)) for text in TEXTS])
    if pairs:
        examples = [Example.pair(a, b, len(a) - 1, len(b) - 1) for a, b in (TEXTS[:2], TEXTS[2:])]
        chosen, rejected = theirs(ids).logits.reshape(2, 2).T
        expected = (-torch.nn.functional.logsigmoid(chosen - rejected) + 0.1 * (chosen + rejected) ** 2).mean()
    else:
        examples = [Example.next_tokens(text, [token != 6 for token in text]) for text in TEXTS]
        expected = theirs(ids, labels=ids.masked_fill((ids == tiny.PAD) | (ids == 6), -100)).loss
    expected.backward()
    packed = jaxrlhf.pack_examples(examples, width=10, rows_per_pass=1, most=5)
    assert packed.passes == 2
    grads, metrics = jax.jit(lambda x: packed_means(x, None, packed, model.architecture, LearningConfig(), 0.1))(params)
    assert_allclose(metrics["loss/total"], expected.item(), rtol=1e-5)
    jaxrlhf.save_pretrained(tmp_path / "grads", model, grads)
    for weight, ours in zip(theirs.parameters(), oracle.load(tmp_path / "grads", pairs).parameters(), strict=True):
        assert_allclose(ours, weight.grad, atol=1e-5)


@pytest.fixture
def job(settings, tmp_path):
    def job(rows, **changes):
        common = {name: settings[name] for name in ("model", "output_dir", "optimizer", "mesh")}
        return (
            common
            | {
                "steps": 30,
                "batch": {"size": 8},
                "data": {"path": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))},
            }
            | changes
        )

    return job


def quietly(function, settings):
    return function(settings, say=lambda _: None)


DEMONSTRATIONS = [{"prompt": f"{a} {b}", "completion": " very good"} for a in "abcde" for b in "fghij"]
PAIRS = [{"prompt": f"{a} {b}", "chosen": " good", "rejected": " bad"} for a in "abcdefgh" for b in "fghij"]


def test_sft_learns_resumes_exactly_and_keeps_the_best(job, tmp_path):
    settings = job(
        DEMONSTRATIONS, eval={"holdout": 9, "every": 10, "keep_best": True}, mesh={"data": 2, "fsdp": 2, "tensor": 2}
    )
    quietly(jaxrlhf.sft, settings | {"output_dir": tmp_path / "whole"})
    quietly(jaxrlhf.sft, settings | {"steps": 10})
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    result = CliRunner().invoke(app, ["sft", str(tmp_path / "sft.yaml")])
    assert result.exit_code == 0 and "Resuming after step 10" in result.output
    assert re.search(r"mark the trained tokens.\n  \| <s> \w \w⟦ very good</s>⟧\n", result.output)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    losses = {
        row["step"]: row["eval/loss"] for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl") if "eval/loss" in row
    }
    assert list(losses) == [10, 20, 30] and losses[30] < losses[10] < 0.5
    assert json.loads((tmp_path / "run/best/eval.json").read_text())["step"] == 30
    with pytest.raises(InputError, match="different run: kind was 'sft'"):
        quietly(jaxrlhf.train_reward_model, job(PAIRS))


@pytest.mark.oracle
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_reward_model_learns_centred_scores_and_goes_straight_into_train(job, settings, tmp_path, lora):
    import peft

    from tests import oracle

    quietly(jaxrlhf.train_reward_model, job(PAIRS, lora=lora, centering=0.1, steps=60))
    last, exported = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[-1], tmp_path / "run/model"
    assert last["eval/accuracy"] == 1 and abs(last["eval/score/mean"]) < 0.2 * last["eval/score/margin"]
    scores = classifier(exported)(batch([" good", " bad", " good"], prompts=["a f"] * 3))
    assert scores[0] > 0
    models = [oracle.load(exported, classifier=True)]
    if lora:
        base = tiny.transformers.AutoModelForSequenceClassification.from_pretrained(settings["model"], num_labels=1)
        models.append(peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter").requires_grad_(False))
    ids = jaxrlhf.open_pretrained(exported).tokenizer.apply_chat_template(chat("a f", " good"))["input_ids"]
    assert_allclose([oracle.logits(model, ids)[0] for model in models], scores[0], atol=1e-4)


def test_generate_asks_a_base_model_as_its_instructions_did(job, tmp_path):
    settings = job([{"instruction": "a", "output": " good"}], steps=1)
    settings["data"]["chat"] = False
    quietly(jaxrlhf.sft, settings)
    said = []
    jaxrlhf.generate(tmp_path / "run", ["a"], max_new_tokens=1, say=said.append)
    # This tokenizer has no newline, so "a" with one after it is the unknown word.
    assert said == ["The model reads:\n  | <s><pad>⟦...⟧"]


@pytest.mark.parametrize(("start", "reply"), [("a", " good"), ("<s> user a</s> assistant", "good")])
def test_a_reward_model_that_learnt_from_whole_texts_reads_such_texts_in_train(job, tmp_path, start, reply):
    row = {"chosen": f"{start} good", "rejected": f"{start} bad"}
    quietly(jaxrlhf.train_reward_model, job([row], steps=1))
    model = jaxrlhf.open_pretrained(tmp_path / "run/model")
    learnt = model.tokenizer(row["chosen"].removeprefix("<s>") + "</s>").input_ids
    assert InputEncoder(model).encode("a", reply, ended=True).ids == learnt


@pytest.mark.parametrize(
    ("function", "rows", "message"),
    [
        (jaxrlhf.sft, [{"topic": "a"}], "needs `messages`, `prompt` and `completion`, or `text`"),
        (jaxrlhf.sft, [{"text": "a"}, {"text": None}], "line 2"),
        (jaxrlhf.sft, [{"text": "a"}, {"text": " a" * 70}], "line 2: a text has 72 tokens, more than 64"),
        (jaxrlhf.train_reward_model, [{"chosen": "a"}], "no `rejected` column"),
        (
            jaxrlhf.train_reward_model,
            [{"chosen": chat("a"), "rejected": chat("b")}],
            "line 1: .* the assistant's reply",
        ),
    ],
)
def test_bad_rows_are_named_before_compiling(job, function, rows, message):
    with tiny.compilations() as compiled, pytest.raises(InputError, match=message):
        quietly(function, job(rows))
    assert compiled == [] and not Path(job(rows)["output_dir"]).exists()


def test_texts_of_any_length_compile_nothing_new_and_long_ones_can_be_dropped(job):
    settings, said = job([{"text": " a" * n} for n in range(1, 70, 3)], steps=6), []
    with tiny.compilations() as compiled:
        state = jaxrlhf.sft(
            settings | {"data": settings["data"] | {"too_long": "drop"}}, say=lambda x: said.append((x, len(compiled)))
        )
    assert "\nLeft out 2 row(s)" in said[0][0]
    assert len({count for line, count in said if line.startswith("step")}) == 1
    chex.assert_tree_all_finite(state)
    assert np.ptp([row["tokens"] for row in tiny.read_jsonl(Path(settings["output_dir"]) / "metrics.jsonl")]) > 30

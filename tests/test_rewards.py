import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrlhf import InputError
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.io.prompts import Dataset
from jaxrlhf.rewards.completions import Completions, TrainerState
from jaxrlhf.rewards.config import RewardConfig
from jaxrlhf.rewards.scorer import Scorer
from tests import tiny
from tests.tiny import BOS, EOS, ids

CHAT = [{"role": "user", "content": "the film"}]


def scorer(*rewards, prompts=("the film",) * 3):
    dataset = Dataset("data", [1, 2, 3], list(prompts), {"answer": [4, 5, 6]}, [[3]] * 3, 1)
    built = Scorer([RewardConfig(**reward) for reward in rewards], dataset, tiny.config())
    built.load(tiny.one_device())
    return built


def classifier(folder, **settings):
    return scorer({"model": str(folder), **settings}).classifiers[0]


def batch(prompt="the film", texts=(" was good", " was very bad", "")):
    origins = [f"data, line {n}" for n in (1, 2, 3)]
    return Completions(
        None, [prompt] * 3, list(texts), [[7, EOS], [7, 8], [EOS]], [True, False, True], {"answer": [4, 5, 6]}, origins,
        TrainerState(0, 9, 0.0),
    )  # fmt: skip


def test_functions_are_called_as_trl_calls_them():
    seen = {}

    def everything(prompts, completions, completion_ids, log_metric, log_extra, **rest):
        seen.update(rest, completions=completions, ids=completion_ids, thread=threading.current_thread())
        prompts[0][0]["content"] = "changed"
        log_metric("parsed", 0.5)
        log_extra("note", ["x", "y", "z"])
        return np.array([0.7, 1, 2])

    given = batch(CHAT)
    scores = scorer({"function": everything}, {"function": lambda answer: answer, "weight": 0.1})(given)
    assert_allclose(scores.total, [1.1, 1.5, 2.6], rtol=1e-6)
    assert seen["completions"][0] == [{"role": "assistant", "content": " was good"}] and seen["ids"][0] == [7, EOS]
    assert (seen["answer"], seen["trainer_state"].max_steps, seen["thread"]) == ([4, 5, 6], 9, threading.main_thread())
    assert (given.metrics, given.extras) == ({"parsed": [0.5]}, {"note": ["x", "y", "z"]})
    assert CHAT[0]["content"] == "the film"


def test_none_adds_nothing_and_a_row_of_nones_is_unscored():
    parts = [[1, None, None], [3, 2, None], [9, 9, 9]]
    rewards = [
        {"function": lambda part=part: part, "weight": weight} for part, weight in zip(parts, (1, 2, 0), strict=True)
    ]
    scores = scorer(*rewards)(batch())
    assert scores.total.tolist() == [7, 4, 0] and scores.scored.tolist() == [True, True, False]
    assert list(scores.parts) == ["<lambda>", "<lambda>_2", "<lambda>_3"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: [1, float("nan"), 3], r"mine returned nan for sample 1 \(data, line 2"),
        (lambda: [1, 2, 1e39], "for sample 2"),
        (lambda: ["1", 2, 3], "returned '1' for sample 0"),
        (lambda: [1, 2], "2 scores for 3 completions"),
        (lambda: 1.0, "returned 1.0 for 3 completions"),
        (lambda: 1 / 0, r"mine raised ZeroDivisionError: division by zero \(test_rewards.py, line \d+\)"),
        (lambda solution: [], "missing a required argument: 'solution'.*completion_ids.*answer"),
        ("nowhere.py:f", "nowhere.py does not exist"),
        ("json:nothing", "json has no function 'nothing'"),
        ("no_such_module:f", "ModuleNotFoundError"),
        ("brevity", "file.py:name or module:name"),
    ],
)
def test_a_bad_function_is_named(function, message):
    with pytest.raises(InputError, match=message):
        scorer({"function": function, "name": "mine"})(batch())


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("decoder"), tiny.hf_config("llama", ["score"]), template=None)


def test_a_decoder_gets_eos_only_after_a_finished_response(decoder):
    text = [BOS, *ids("the film was")]
    assert classifier(decoder).input_ids("the film", " was", finished=True) == [*text, EOS]
    assert classifier(decoder).input_ids("the film", " was", finished=False) == text
    assert classifier(decoder, append_eos=True).input_ids("the film", " was", finished=False) == [*text, EOS]


def test_a_template_is_the_reward_models_own_and_closes_only_finished_turns(tmp_path):
    reward = classifier(tiny.write_model(tmp_path, tiny.hf_config("llama", ["score"])))
    turns = [BOS, *ids("user the film"), EOS, *ids("assistant good")]
    assert reward.input_ids(CHAT, "good", finished=True) == [*turns, EOS]
    assert reward.input_ids(CHAT, "good", finished=False) == turns


def test_input_past_the_context_is_never_cut_silently(decoder):
    with pytest.raises(InputError, match="line 2: .* new ones exceed its context of 64"):
        scorer({"model": str(decoder)}, prompts=["a", " a" * 60, "a"])
    long = batch(texts=[" a" * 70 + " good", "", ""])
    with pytest.raises(InputError, match="line 1: 75 tokens exceed its context of 64"):
        classifier(decoder)(long)
    for side, kept in [("start", "a " * 61 + "good"), ("end", "the film" + " a" * 60)]:
        reward = classifier(decoder, truncate=side)
        assert_allclose(reward(long)[0], reward.logits([[BOS, *ids(kept), EOS]])[0, 0], atol=1e-5)


def test_a_missing_head_or_label_is_an_error(model_folder, tmp_path):
    with pytest.raises(InputError, match="no classification head"):
        classifier(model_folder)
    tiny.write_model(tmp_path, tiny.hf_config("distilbert", ["no", "yes"]))
    for settings in ({}, {"label": "maybe"}, {"label": 2}):
        with pytest.raises(InputError, match="it has no, yes"):
            classifier(tmp_path, **settings)


def test_texts_of_any_length_compile_nothing_new(decoder):
    reward = classifier(decoder)
    reward(batch())
    with tiny.compilations() as compiled:
        reward(batch(texts=[" a" * 50, " b" * 40, " c" * 30]))
    assert compiled == []


CLASSIFIERS = [("gpt2", {}), ("llama", {"pad_token_id": EOS}), ("llama", {"pad_token_id": None}), ("distilbert", {})]


@pytest.mark.oracle
@pytest.mark.parametrize(("kind", "fields"), CLASSIFIERS)
def test_scores_are_those_of_transformers(kind, fields, tmp_path):
    from tests import oracle

    oracle.write_checkpoint(tmp_path, tiny.hf_config(kind, ["no", "maybe", "yes"], **fields))
    theirs, given = oracle.load(tmp_path, classifier=True), batch()
    reward = classifier(tmp_path, label="yes")
    rows = [reward.input_ids(*row) for row in zip(given.prompts, given.texts, given.finished, strict=True)]
    logits = np.array([oracle.logits(theirs, row) for row in rows])
    assert_allclose(reward(given), logits[:, 2], atol=1e-4)
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    assert_allclose(classifier(tmp_path, label=1, output="probability")(given), probabilities[:, 1], atol=1e-4)
    assert open_pretrained(tmp_path).architecture.labels == ("no", "maybe", "yes")

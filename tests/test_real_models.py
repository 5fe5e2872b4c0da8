"""Real checkpoints from the hub, against transformers in float32."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf.models.lora import LoRAConfig
from tests import oracle, tiny
from tests.rewarding import classifier, encode

pytestmark = [pytest.mark.oracle, pytest.mark.hub]

TEXTS = ["Hello", "The film was a delight from start to finish.", "I would not go back: cold food, and rude staff"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", ("HuggingFaceTB/SmolLM2-135M-Instruct")])
def test_logits_before_and_after_training_and_export(name, tmp_path):
    model, params = jaxrlhf.load_pretrained(name, mesh=tiny.one_device())
    rows, architecture = model.tokenizer(TEXTS).input_ids, model.architecture
    theirs = oracle.load(name)
    oracle.assert_same_logits(theirs, architecture, params, rows, 1e-3)

    config = jaxrlhf.PPOConfig(sampling={"max_new_tokens": 4}, batch={"prompts": 3}, optimizer={"learning_rate": 1e-5})
    state = jaxrlhf.init_state(params, architecture, config)
    rollout = jaxrlhf.rollout(state, jaxrlhf.Sequences.from_lists(rows), architecture, config)
    for logprobs in (rollout.logprobs, rollout.ref_logprobs):
        oracle.assert_same_logprobs(theirs, rollout.prompts, rollout.responses, logprobs, 1e-3)
    state, metrics = jaxrlhf.update(state, rollout, np.arange(3.0), architecture, config)
    assert metrics["policy/logprob_gap"] < 1e-4

    jaxrlhf.save_pretrained(tmp_path, model, state.policy)
    exported = oracle.load(tmp_path)
    oracle.assert_same_logits(exported, architecture, state.policy, rows, 1e-3)
    assert abs(oracle.logits(exported, rows[1]) - oracle.logits(theirs, rows[1])).max() > 1e-2
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(TEXTS).input_ids == rows and tokenizer.chat_template == model.tokenizer.chat_template


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_logits_of_further_models(name):
    model, params = jaxrlhf.load_pretrained(name, mesh=tiny.one_device())
    rows, theirs = model.tokenizer(TEXTS).input_ids, oracle.load(name)
    # Pythia's logits are near 1,000, and its attention scores larger still, so float32 itself is the limit: the bound
    # is how far transformers' own float32 is from its float64.
    rounding = max(
        abs(oracle.logits(theirs, ids) - oracle.logits(oracle.load(name).double(), ids)).max() for ids in rows
    )
    oracle.assert_same_logits(theirs.double(), model.architecture, params, rows, max(1e-3, 3 * rounding))


def test_the_sentiment_classifier_before_and_after_export(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reward = classifier(name, label="POSITIVE")
    ours = reward.logits([encode(reward, text[:3], text[3:]) for text in TEXTS])
    jaxrlhf.save_pretrained(tmp_path, reward.model, reward.params)
    for source in (name, tmp_path):
        batch = tiny.transformers.AutoTokenizer.from_pretrained(source)(TEXTS, padding=True, return_tensors="pt")
        assert_allclose(ours, oracle.load(source, classifier=True)(**batch).logits, atol=1e-3)
    assert ours.argmax(-1)[1:].tolist() == [1, 0]


def test_an_adapters_tokenizer_loads_though_only_the_bases_config_gave_its_class(tmp_path):
    model, lora = jaxrlhf.open_pretrained("distilbert/distilgpt2"), LoRAConfig(rank=1)
    jaxrlhf.save_adapter(tmp_path, model, tiny.adapters(model.architecture, lora), lora)
    exported = tiny.transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(TEXTS).input_ids == model.tokenizer(TEXTS).input_ids and exported.eos_token == "<|endoftext|>"
    shutil.copy(model.source.folder / "tokenizer_config.json", tmp_path)
    assert jaxrlhf.open_pretrained(tmp_path).tokenizer.eos_token == "<|endoftext|>"

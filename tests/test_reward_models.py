import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf import InputError
from tests import tiny
from tests.rewarding import CHAT, batch, classifier, encode, scorer
from tests.tiny import BOS, EOS, ids


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("decoder"), tiny.hf_config("llama", ["score"]), template=None)


def test_a_decoders_input_ends_as_in_its_training_unless_that_is_turned_off(decoder):
    text = [BOS, *ids("the film was")]
    assert encode(classifier(decoder), "the film", " was").ids == [*text, EOS]
    assert encode(classifier(decoder), "the film", " was", finished=False).ids == [*text, EOS]
    assert encode(classifier(decoder, append_eos=False), "the film", " was", finished=False).ids == text


def test_a_template_is_the_reward_models_own(tmp_path):
    reward = classifier(tiny.write_model(tmp_path, tiny.hf_config("llama", ["score"])))
    turns = [BOS, *ids("user the film"), EOS, *ids("assistant good")]
    assert encode(reward, CHAT, "good").ids == [*turns, EOS]
    assert encode(reward, CHAT, "good", finished=False).ids == [*turns, EOS]
    assert encode(classifier(tmp_path, append_eos=False), CHAT, "good", finished=False).ids == turns
    assert encode(classifier(tmp_path, input="completion"), CHAT, "good").ids == [BOS, *ids("good"), EOS]
    assert encode(classifier(tmp_path, input="concatenation"), "a", " b").ids == [BOS, *ids("a b"), EOS]
    assert "reads, for example: '<s> user the film</s> assistant" in reward.example(batch()).replace(
        "<s>user", "<s> user"
    )


def test_input_past_the_context_is_never_cut_silently(decoder):
    with pytest.raises(InputError, match="line 2: .* new ones exceed its context of 64"):
        scorer({"model": str(decoder)}, prompts=["a", " a" * 60, "a"])
    long = " a" * 70 + " good"
    given = batch([long, "", ""])
    assert classifier(decoder)(given) == classifier(decoder, truncate="start")(batch([long, "", ""]))
    assert given.metrics == {f"reward/{decoder.name}/truncated": [1, 0, 0]}
    for side, kept in [("start", "a " * 61 + "good"), ("end", "the film" + " a" * 60)]:
        assert encode(classifier(decoder, truncate=side), "the film", long).ids == [BOS, *ids(kept), EOS]


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("kind", ["pair", "concatenation", "template"])
def test_a_prompt_longer_than_the_context_does_not_push_the_completion_out(tmp_path, kind, side):
    folder = tiny.write_model(tmp_path, tiny.hf_config("bert", ["score"]))
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", EOS), ("<s>", BOS))
    tokenizer.save_pretrained(folder)
    encoded = encode(classifier(folder, input=kind, truncate=side), "a" + " a" * 99, " very good").ids
    assert len(encoded) == 64 and encoded[0] == BOS and encoded[-3:] == [*ids("very good"), EOS]
    assert encoded.count(EOS) == (1 if kind == "concatenation" else 2)


def test_a_missing_head_label_or_template_is_an_error(model_folder, decoder, tmp_path):
    with pytest.raises(InputError, match="no classification head"):
        classifier(model_folder)
    with pytest.raises(InputError, match="no chat template"):
        classifier(decoder, input="template")
    tiny.write_model(tmp_path, tiny.hf_config("distilbert", ["no", "yes"]))
    for settings in ({}, {"label": "maybe"}, {"label": 2}):
        with pytest.raises(InputError, match="it has no, yes"):
            classifier(tmp_path, **settings)


def test_texts_of_any_length_compile_nothing_new(decoder):
    reward = classifier(decoder)
    reward(batch())
    with tiny.compilations() as compiled:
        reward(batch([" a" * 50, " b" * 40, " c" * 30]))
    assert compiled == []


def test_a_critic_starts_from_a_reward_model_of_another_shape(decoder, settings):
    config, (model, params) = (
        tiny.config(critic={"kind": "separate"}),
        jaxrlhf.load_pretrained(decoder, mesh=tiny.one_device()),
    )
    state = tiny.state(config, critic=(model.architecture, params))
    prompts, responses = jaxrlhf.Sequences.from_lists([[BOS, *ids("a")]]), jaxrlhf.Sequences.from_lists([ids("b c")])
    values = jaxrlhf.rollout_from_tokens(state, prompts, responses, tiny.GPT2, config).values
    reward = classifier(decoder, append_eos=False)
    assert_allclose(
        values[0], reward.logits([encode(reward, "a", text, False) for text in ("", " b")])[:, 0], atol=1e-5
    )

    settings |= {"critic": {"kind": "separate", "model": str(decoder)}, "lora": {"rank": 2}}
    for steps in (1, 2):
        trained = jaxrlhf.train(settings | {"steps": steps}, say=lambda _: None)
    assert 0 < abs(trained.critic["head"]["value"]["kernel"] - params["score"]["kernel"]).max() < 0.1


DECODERS = ["gpt2", "gpt_neox", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "smollm3"]
CLASSIFIERS = [
    *((kind, {"num_attention_heads": 2}) for kind in [*DECODERS, "distilbert", "bert", "roberta"]),
    ("llama", {"pad_token_id": EOS}),
    ("llama", {"pad_token_id": None}),
]


@pytest.mark.oracle
@pytest.mark.parametrize(("kind", "fields"), CLASSIFIERS)
def test_scores_are_those_of_transformers(kind, fields, tmp_path):
    from tests import oracle

    oracle.write_checkpoint(tmp_path, tiny.hf_config(kind, ["no", "maybe", "yes"], **fields))
    theirs, given = oracle.load(tmp_path, classifier=True), batch()
    reward = classifier(tmp_path, label="yes", input="concatenation")
    rows = [encode(reward, *row).ids for row in zip(given.prompts, given.texts, given.finished, strict=True)]
    logits = np.array([oracle.logits(theirs, row) for row in rows])
    assert_allclose(reward(given), logits[:, 2], atol=1e-4)
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    second = classifier(tmp_path, label=1, output="probability", input="concatenation")
    assert_allclose(second(given), probabilities[:, 1], atol=1e-4)


@pytest.mark.oracle
def test_a_text_pair_carries_its_token_types(tmp_path):
    from tests import oracle

    oracle.write_checkpoint(tmp_path, tiny.hf_config("bert", ["score"]))
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", EOS), ("<s>", BOS))
    tokenizer.save_pretrained(tmp_path)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tiny.edit_json(tmp_path / "tokenizer_config.json", model_input_names=names)
    given = batch()
    inputs = tiny.transformers.AutoTokenizer.from_pretrained(tmp_path)(
        given.prompts, given.texts, padding=True, return_tensors="pt"
    )
    assert inputs["token_type_ids"].any()
    assert_allclose(
        classifier(tmp_path, input="pair")(given), oracle.load(tmp_path, True)(**inputs).logits[:, 0], atol=1e-4
    )


@pytest.mark.oracle
def test_the_recipe_for_other_architectures_wraps_a_pytorch_model(tmp_path):
    from tests import oracle
    from tests.rewarding import score

    oracle.write_checkpoint(tmp_path, tiny.hf_config("electra", ["no", "yes"], embedding_size=8))
    recipe = {
        "function": f"{tiny.ROOT}/examples/torch_reward.py:classify",
        "arguments": {"model": str(tmp_path), "label": "yes"},
    }
    expected = [oracle.logits(oracle.load(tmp_path, True), [BOS, *ids(f"the film{text}")])[1] for text in batch().texts]
    assert_allclose(score(recipe).total, expected, atol=1e-5)

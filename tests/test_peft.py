"""Adapters that PEFT wrote: the same logits here, and in PEFT again after more training."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf.io.pretrained import as_reward_model
from jaxrlhf.models.lora import LoRAConfig
from tests import oracle, tiny

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:::peft.*")]

LORA = LoRAConfig(rank=2, alpha=3, targets=("query", "value", "down"))
BASES = {
    "llama": lambda: tiny.hf_config("llama"),
    "tied": lambda: tiny.hf_config("llama", tie_word_embeddings=True),
    "gpt2": lambda: tiny.hf_config("gpt2"),
    "neox": lambda: tiny.hf_config("gpt_neox", num_attention_heads=2),
    "multimodal": tiny.multimodal_config,
}
ADAPTERS = {
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {r"layers\.1\..*v_proj": 5, "proj": 7, "^q_proj": 7},
            "alpha_pattern": {"up_proj": 1, "^model.layers.0.mlp.down_proj": 20},
        },
    ),
    "some layers": ("llama", {"target_modules": ["q_proj", "k_proj"], "layers_to_transform": [1]}),
    "whole modules": ("llama", {"modules_to_save": ["mlp", "norm", "lm_head"]}),
    "embedding and head": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding and head, kept tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "whole embedding, kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "fused, with biases": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "fused by head": ("neox", {"target_modules": ["query_key_value", "lm_head"]}),
    "vision too": ("multimodal", {"target_modules": ["q_proj", "fc1", "embed_tokens"]}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: oracle.write_checkpoint(tmp_path_factory.mktemp(name), config()) for name, config in BASES.items()}


def write_adapter(folder, base, **settings):
    """Returns the model that PEFT saved it from."""
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | settings))
    oracle.nudge(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def in_peft(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def assert_loads_and_trains_on(folder, theirs, output):
    """Returns the exports after more training: the adapter as PEFT loads it, and the merged model."""
    model, params = jaxrlhf.load_pretrained(folder, mesh=tiny.one_device())
    oracle.assert_same_logits(theirs, model.architecture, params, tiny.PROMPTS, 1e-4)

    trained = tiny.adapters(model.architecture, LORA)
    adapted = jaxrlhf.adapt(params, trained, LORA)
    jaxrlhf.save_adapter(output / "adapter", model, trained, LORA)
    jaxrlhf.save_pretrained(output / "model", model, adapted)
    exports = in_peft(output / "adapter"), oracle.load(output / "model")
    for exported in exports:
        oracle.assert_same_logits(exported, model.architecture, adapted, tiny.PROMPTS, 1e-4)
    again, params = jaxrlhf.load_pretrained(output / "adapter", mesh=tiny.one_device())
    oracle.assert_same_logits(exports[0], again.architecture, params, tiny.PROMPTS, 1e-4)
    return exports


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_pefts_logits_and_so_does_the_one_trained_from_it(name, bases, tmp_path):
    base, settings = ADAPTERS[name]
    theirs = write_adapter(tmp_path / "start", oracle.load(bases[base]), **settings)
    assert abs(oracle.logits(theirs, [5, 6]) - oracle.logits(oracle.load(bases[base]), [5, 6])).max() > 0.05
    exports = assert_loads_and_trains_on(tmp_path / "start", theirs, tmp_path)
    if base == "multimodal":
        image = oracle.torch.rand(1, 3, 32, 32)
        expected, *found = (x.get_image_features(image).pooler_output for x in (theirs, *exports))
        assert_allclose(found, [expected] * 2, atol=1e-4)


def test_an_adapter_beside_the_weights_goes_on_them(bases, tmp_path):
    folder = shutil.copytree(bases["llama"], tmp_path / "both")
    write_adapter(folder, oracle.load(folder))
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(bases["tied"]))
    assert_loads_and_trains_on(folder, oracle.load(folder), tmp_path)


def test_an_adapter_with_added_tokens_brings_its_tokenizer_and_embedding(bases, tmp_path):
    base, tokenizer = oracle.load(bases["tied"]), tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = write_adapter(tmp_path / "start", base)
    tokenizer.save_pretrained(tmp_path / "start")
    base.config.save_pretrained(tmp_path / "start")  # Some trainers leave a config with no weights.
    assert_loads_and_trains_on(tmp_path / "start", theirs, tmp_path)
    assert jaxrlhf.open_pretrained(tmp_path / "model").encode(["<tool>"]).to_lists() == [[tiny.BOS, tiny.VOCAB]]


@pytest.mark.parametrize("kind", ["llama", "multimodal", "bert", "roberta", "distilbert"])
def test_a_reward_models_adapter_brings_its_head(kind, bases, tmp_path):
    classifier = tiny.transformers.AutoModelForSequenceClassification
    base = bases.get(kind, tmp_path / "base")
    if kind not in bases:
        pretraining = tiny.transformers.AutoModelForPreTraining.from_config(tiny.hf_config(kind))
        oracle.nudge(pretraining.parameters())
        pretraining.save_pretrained(base)
        tiny.tokenizer().save_pretrained(base)
    settings = {"task_type": "SEQ_CLS", "target_modules": ["q_proj", "query", "q_lin"]}
    theirs = write_adapter(tmp_path / "start", classifier.from_pretrained(base, num_labels=1), **settings)
    model, params = jaxrlhf.load_pretrained(tmp_path / "start", mesh=tiny.one_device())
    jaxrlhf.save_pretrained(tmp_path / "model", model, params)
    ids = tiny.ids("the film was good")
    before = oracle.logits(oracle.load(tmp_path / "model", classifier=True), ids)
    assert_allclose(before, oracle.logits(theirs, ids), atol=1e-4)

    model, trained = as_reward_model(model), tiny.adapters(model.architecture, LORA)
    jaxrlhf.save_adapter(tmp_path / "adapter", model, trained, LORA)
    jaxrlhf.save_pretrained(tmp_path / "model", model, jaxrlhf.adapt(params, trained, LORA))
    after = oracle.logits(oracle.load(tmp_path / "model", classifier=True), ids)
    theirs = peft.PeftModel.from_pretrained(classifier.from_pretrained(base, num_labels=1), tmp_path / "adapter")
    assert_allclose(oracle.logits(theirs.requires_grad_(False), ids), after, atol=1e-4)
    assert abs(after - before) > 1e-2


def test_a_run_from_an_adapter_has_it_as_its_reference(settings, tmp_path):
    start = write_adapter(tmp_path / "start", oracle.load(settings["model"]))
    settings |= {"model": str(tmp_path / "start"), "lora": {"rank": 2}, "algorithm": {"name": "grpo"}}
    state = jaxrlhf.train(settings, say=lambda _: None)
    architecture = jaxrlhf.open_pretrained(tmp_path / "start").architecture
    oracle.assert_same_logits(start, architecture, state.reference, tiny.PROMPTS, 1e-4)
    kl = np.array([row["kl/sequence"] for row in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")])
    assert kl[0] < 1e-5 < 1e-3 < kl[-1]
    trained = jaxrlhf.adapt(state.reference, state.policy, LoRAConfig(rank=2))
    for theirs in (in_peft(tmp_path / "run/adapter"), oracle.load(tmp_path / "run/adapter")):
        oracle.assert_same_logits(theirs, architecture, trained, tiny.PROMPTS, 1e-4)

    write_adapter(tmp_path / "start", oracle.load(start.peft_config["default"].base_model_name_or_path))
    with pytest.raises(jaxrlhf.InputError, match="holds a different run: model"):
        jaxrlhf.train(settings | {"steps": 5})


def test_one_of_several_named_adapters_is_chosen_by_its_folder(bases, tmp_path):
    theirs = peft.get_peft_model(oracle.load(bases["llama"]), peft.LoraConfig(init_lora_weights=False), "brief")
    theirs.save_pretrained(tmp_path)
    with pytest.raises(jaxrlhf.InputError, match=r"did you mean .*/brief\?"):
        jaxrlhf.open_pretrained(tmp_path)
    model, params = jaxrlhf.load_pretrained(tmp_path / "brief", mesh=tiny.one_device())
    oracle.assert_same_logits(theirs.requires_grad_(False), model.architecture, params, tiny.PROMPTS, 1e-4)


@pytest.mark.parametrize(
    ("saved_with", "edited", "message"),
    [
        ({"use_dora": True}, {}, "use_dora = True in adapter_config.json is not supported; merge"),
        ({"use_dora": True}, {"use_dora": False}, "lora_magnitude_vector is not part of a plain LoRA adapter"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({"trainable_token_indices": [3]}, {}, "trainable_token_indices"),
        ({}, {"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({}, {"task_type": "TOKEN_CLS"}, "task_type"),
        ({}, {"task_type": "SEQ_CLS"}, "score.weight is missing"),
        ({}, {"r": 4}, "does not have the rank 4"),
        ({}, {"lora_alpha": "high"}, "lora_alpha in adapter_config.json is not valid"),
        ({}, {"alpha_pattern": {"(": 1}}, "alpha_pattern in adapter_config.json is not valid"),
        ({}, {"base_model_name_or_path": None}, "names no base model"),
        ({}, {"base_model_name_or_path": "./moved"}, "base_model_name_or_path .* ./moved does not exist"),
    ],
)
def test_an_adapter_that_would_give_other_logits_is_refused_by_name(saved_with, edited, message, bases, tmp_path):
    write_adapter(tmp_path, oracle.load(bases["llama"]), **saved_with)
    tiny.edit_json(tmp_path / "adapter_config.json", **edited)
    with pytest.raises(jaxrlhf.InputError, match=message):
        jaxrlhf.load_pretrained(tmp_path)


def test_an_adapter_of_another_model_or_in_a_pickle_is_refused(bases, tmp_path):
    write_adapter(tmp_path, oracle.load(bases["llama"]))
    other = tiny.write_model(tmp_path / "other", tiny.hf_config("llama", head_dim=6))
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(other))
    with pytest.raises(jaxrlhf.InputError, match=r"q_proj has shape \(16, 16\), and the base model's is \(24, 16\)"):
        jaxrlhf.load_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(jaxrlhf.InputError, match="has no adapter_model.safetensors. .* never pickles"):
        jaxrlhf.open_pretrained(tmp_path)

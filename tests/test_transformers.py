"""Small checkpoints that transformers wrote: the same logits, with the cache and after export too."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jaxrlhf
from jaxrlhf.io.adapters import export_bytes
from tests import oracle, tiny

pytestmark = pytest.mark.oracle

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"head_dim": 8, "query_pre_attn_scalar": 3}
MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "llama 2": ("llama", {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
    "llama 3": (
        "llama",
        {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_theta": 50.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 4}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "pythia": ("gpt_neox", {"num_attention_heads": 2, "rotary_pct": 0.5}),
    "neox, sequential": (
        "gpt_neox",
        {"num_attention_heads": 2, "use_parallel_residual": False, "attention_bias": False},
    ),
}
ROWS = [*tiny.PROMPTS, list(range(3, 23))]


@pytest.mark.parametrize("name", MODELS)
def test_logits_sampling_and_export(name, tmp_path):
    kind, fields = MODELS[name]
    source = oracle.write_checkpoint(
        tmp_path / "source", tiny.hf_config(kind, **fields), "bfloat16", max_shard_size="3KB"
    )
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    theirs, architecture = oracle.load(source), model.architecture
    oracle.assert_same_logits(theirs, architecture, params, ROWS, 1e-4)

    samples = jaxrlhf.sample(
        params, tiny.prompts(), jax.random.key(0), architecture, jaxrlhf.SamplingConfig(max_new_tokens=12)
    )
    assert samples.responses.lengths.max() == 12
    oracle.assert_same_logprobs(theirs, tiny.prompts(), samples.responses, samples.logprobs, 1e-4)

    changed = tiny.params(architecture)
    jaxrlhf.save_pretrained(tmp_path / "export", model, changed, shard_bytes=4000)
    exported = oracle.load(tmp_path / "export")
    oracle.assert_same_logits(exported, architecture, changed, ROWS, 1e-4)
    assert (exported.get_input_embeddings().weight is exported.get_output_embeddings().weight) == architecture.tied
    assert tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").dtype == oracle.torch.float32


AS_WRITTEN_BY_4 = {
    "llama 3": {"rope_theta": 50.0, "rope_scaling": LLAMA3},
    "qwen2": {"rope_theta": 1e4, "rope_scaling": None},
    "gemma3": {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "pythia": {"rotary_pct": 0.5, "rotary_emb_base": 10000},
}


@pytest.mark.parametrize("name", AS_WRITTEN_BY_4)
def test_a_config_of_transformers_4_gives_the_same_architecture(name, tmp_path):
    tiny.write_model(tmp_path, tiny.hf_config(MODELS[name][0], **MODELS[name][1]))
    expected, config = (
        jaxrlhf.open_pretrained(tmp_path).architecture,
        json.loads((tmp_path / "config.json").read_text()),
    )
    old = {
        key: x
        for key, x in config.items()
        if key not in ("rope_parameters", "layer_types", "dtype", "_sliding_window_pattern")
    }
    (tmp_path / "config.json").write_text(json.dumps(old | {"torch_dtype": "float32"} | AS_WRITTEN_BY_4[name]))
    assert jaxrlhf.open_pretrained(tmp_path).architecture == expected


def test_a_multimodal_gemma_is_exported_whole_even_if_its_folder_has_gone(tmp_path):
    source = oracle.write_checkpoint(tmp_path / "source", tiny.multimodal_config(**MODELS["gemma3"][1]), "bfloat16")
    (source / "preprocessor_config.json").write_text('{"image_seq_length": 4}')
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    before, stored = oracle.load(source), load_file(source / "model.safetensors")
    oracle.assert_same_logits(before, model.architecture, params, ROWS, 1e-4)
    expected_bytes = export_bytes(model, None)
    shutil.rmtree(source)

    changed, export = tiny.params(model.architecture), tmp_path / "export"
    jaxrlhf.save_pretrained(export, model, changed, shard_bytes=4000)
    after = oracle.load(export)
    oracle.assert_same_logits(after, model.architecture, changed, ROWS, 1e-4)
    index = tiny.read_json(export / "model.safetensors.index.json")
    assert index["weight_map"].keys() == stored.keys() and index["metadata"]["total_size"] <= expected_bytes
    for name, weight in before.named_parameters():
        assert oracle.torch.equal(after.get_parameter(name), weight) == ("language_model" not in name), name
    assert tiny.read_json(export / "preprocessor_config.json") == {"image_seq_length": 4}


@pytest.mark.parametrize("stored", ["a head of its own", "the head alone", "a value head"])
def test_the_heads_of_a_tied_checkpoint_are_read_as_transformers_reads_them(stored, tmp_path):
    source = oracle.write_checkpoint(tmp_path / "source", tiny.hf_config("gpt2"))
    tensors = load_file(source / "model.safetensors")
    if stored == "a head of its own":
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"][::-1].copy()
    elif stored == "the head alone":
        tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")
    else:
        tensors |= {
            "v_head.summary.weight": np.ones((1, 16), np.float32),
            "v_head.summary.bias": np.ones(1, np.float32),
        }
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    jaxrlhf.save_pretrained(tmp_path / "export", model, params)
    for folder in (source, tmp_path / "export"):
        oracle.assert_same_logits(oracle.load(folder), model.architecture, params, ROWS, 1e-4)
    assert tiny.read_json(tmp_path / "export/config.json")["tie_word_embeddings"] == (stored != "a head of its own")


def test_a_single_file_comes_before_an_old_index_and_a_file_that_the_config_names_before_both(tmp_path):
    oracle.write_checkpoint(tmp_path, tiny.hf_config("gpt2"), max_shard_size="3KB")
    model, seen = jaxrlhf.open_pretrained(tmp_path), []
    for seed, name in enumerate(["model.safetensors", "chosen.safetensors"]):
        jaxrlhf.save_pretrained(tmp_path / "new", model, tiny.params(model.architecture, seed))
        (tmp_path / "new/model.safetensors").rename(tmp_path / name)
        if name == "chosen.safetensors":
            tiny.edit_json(tmp_path / "config.json", transformers_weights=name)
        model, params = jaxrlhf.load_pretrained(tmp_path, mesh=tiny.one_device())
        oracle.assert_same_logits(oracle.load(tmp_path), model.architecture, params, ROWS, 1e-4)
        seen.append(oracle.logits(oracle.load(tmp_path), [5, 6]))
    assert abs(seen[0] - seen[1]).max() > 0.1
    jaxrlhf.save_pretrained(tmp_path / "new", model, params)
    oracle.assert_same_logits(oracle.load(tmp_path / "new"), model.architecture, params, ROWS, 1e-4)


def test_a_score_head_gives_the_number_of_labels_that_the_config_lacks(tmp_path):
    source = oracle.write_checkpoint(tmp_path / "source", tiny.hf_config("gpt2", ["score"]))
    expected = oracle.logits(oracle.load(source, classifier=True), [5, 6])
    config = tiny.read_json(source / "config.json")
    del config["id2label"], config["label2id"]
    (source / "config.json").write_text(json.dumps(config))
    jaxrlhf.save_pretrained(tmp_path / "export", *jaxrlhf.load_pretrained(source))
    assert_allclose(oracle.logits(oracle.load(tmp_path / "export", classifier=True), [5, 6]), expected)


def test_export_preserves_the_template_its_arguments_and_the_stop_ids(model_folder, tmp_path):
    options = {
        "chat_template": "\n{{ mood }}{{ messages[0].content }}",
        "chat_template_arguments": {"mood": "it's \"%}\n"},
    }
    jaxrlhf.save_pretrained(tmp_path, *jaxrlhf.load_pretrained(model_folder, stop_ids=[9, 2], **options))
    tokenizer, chat = tiny.transformers.AutoTokenizer.from_pretrained(tmp_path), [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "\nit's \"%}\na"
    assert tokenizer.apply_chat_template(chat, tokenize=False, mood="b") == "\nba"
    assert oracle.load(tmp_path).generation_config.eos_token_id == [9, 2]


def test_the_policy_gradient_is_pytorchs(tmp_path):
    source = oracle.write_checkpoint(tmp_path, tiny.hf_config("gpt2"))
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    config, sgd, scores = tiny.config(algorithm={"lam": 1}), optax.sgd(1.0), np.linspace(-1, 1, 8)
    state = jaxrlhf.init_state(params, model.architecture, config, optimizer=sgd)
    rollout = jaxrlhf.rollout(state, tiny.prompts(), model.architecture, config)
    state, _ = jaxrlhf.update(state, rollout, scores, model.architecture, config, optimizer=sgd)

    # At the first step values and KL are zero, so PPO is REINFORCE on the scores, whitened over tokens.
    torch, theirs = oracle.torch, oracle.load(source).requires_grad_()
    per_token = np.repeat(scores, rollout.responses.lengths)
    for prompt, response, score in zip(tiny.PROMPTS, rollout.responses.to_lists(), scores, strict=True):
        logits = theirs(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="sum")
        (loss * (score - per_token.mean()) / per_token.std() / len(per_token)).backward()
    jaxrlhf.save_pretrained(tmp_path / "after", model, state.policy)
    for before, after in zip(theirs.parameters(), oracle.load(tmp_path / "after").parameters(), strict=True):
        assert_allclose((before - after).detach(), before.grad, atol=2e-5)

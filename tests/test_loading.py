"""Model folders that are unusual or broken."""

import json
import shutil

import chex
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrlhf
from jaxrlhf.io.pretrained import open_pretrained
from tests import tiny

pytestmark = pytest.mark.newest


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def edit_config(**fields):
    return lambda folder: tiny.edit_json(folder / "config.json", **fields)


def edit_tensors(change):
    return lambda folder: save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def index_naming(file):
    def change(folder):
        (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {TABLE: file}}))

    return change


TABLE = "transformer.wte.weight"
BROKEN = {
    "'mamba' is not supported": edit_config(model_type="mamba"),
    "scale_attn_by_inverse_layer_idx": edit_config(scale_attn_by_inverse_layer_idx=True),
    "rope_type = 'yarn'": edit_config(model_type="llama", rope_scaling={"rope_type": "yarn", "factor": 2.0}),
    "use_bidirectional_attention": edit_config(model_type="gemma3_text", use_bidirectional_attention=True),
    "quantization_config": edit_config(quantization_config={"bits": 4}),
    "activation 'mish'": edit_config(activation_function="mish"),
    r"has shape \(16, 32\), but config.json implies \(16, 8\)": edit_config(n_inner=8),
    "score.weight is missing": edit_config(architectures=["GPT2ForSequenceClassification"]),
    "wte.weight is missing": edit_tensors(lambda tensors: {k: v for k, v in tensors.items() if k != TABLE}),
    "extra.weight has no place": edit_tensors(lambda tensors: tensors | {"extra.weight": np.zeros(1)}),
    "lm_head.weight is missing": edit_config(tie_word_embeddings=False),
    "names '../model.safetensors', which is outside": index_naming("../model.safetensors"),
    "names '/elsewhere/model.safetensors', which is outside": index_naming("/elsewhere/model.safetensors"),
    "config.json names '../a.safetensors'": edit_config(transformers_weights="../a.safetensors"),
    "I8, and quantised": edit_tensors(lambda tensors: tensors | {TABLE: tensors[TABLE].astype(np.int8)}),
    "never pickles": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "is damaged": lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_model_is_refused_with_the_cause(folder, message):
    BROKEN[message](folder)
    with pytest.raises(jaxrlhf.InputError, match=message):
        jaxrlhf.load_pretrained(folder)


def test_a_bare_trunk_with_old_buffers_and_a_copy_of_the_tied_head_loads(folder):
    extras = {"h.0.attn.bias": np.ones(3, bool), "lm_head.weight": load_file(folder / "model.safetensors")[TABLE]}
    expected = jaxrlhf.load_pretrained(folder)[1]
    edit_tensors(lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()} | extras)(folder)
    chex.assert_trees_all_equal(jaxrlhf.load_pretrained(folder)[1], expected)


def test_only_stop_ids_come_from_the_generation_config(folder):
    plain = open_pretrained(folder).architecture
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9], "top_k": 1, "temperature": 0.1}))
    assert vars(open_pretrained(folder).architecture) == vars(plain) | {"stop_ids": (2, 9)}


def test_a_templates_end_of_turn_stops_a_response_unless_stop_ids_are_set(folder, tmp_path):
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("{{ eos_token }}", "<end>\n"))
    tokenizer.add_tokens(["<end>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    edit_config(vocab_size=tiny.VOCAB + 1)(folder)
    assert open_pretrained(folder, tokenizer=tmp_path / "tokenizer").architecture.stop_ids == (2, tiny.VOCAB)
    assert open_pretrained(folder, tokenizer=tmp_path / "tokenizer", stop_ids=[5]).architecture.stop_ids == (5,)
    with pytest.raises(jaxrlhf.InputError, match="has no token 99"):
        open_pretrained(folder, stop_ids=[99])
    with pytest.raises(jaxrlhf.InputError, match="no argument 'thinking'"):
        open_pretrained(folder, chat_template_arguments={"thinking": False})


def test_added_tokens_are_real_and_spare_rows_are_not(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    edit_config(vocab_size=tiny.VOCAB + 3)(folder)
    assert open_pretrained(folder).architecture.unused_ids == (tiny.VOCAB + 1, tiny.VOCAB + 2)

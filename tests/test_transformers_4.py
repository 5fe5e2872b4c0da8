"""Checkpoints that transformers 4.57 wrote: their exports give our logits and token ids in it and in version 5."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_allclose

import jaxrlhf
from jaxrlhf.io.families import FAMILIES
from jaxrlhf.io.pretrained import as_reward_model
from jaxrlhf.models.lora import LoRAConfig
from tests import oracle, tiny
from tests.test_transformers import AS_WRITTEN_BY_4, GEMMA, MODELS

pytestmark = pytest.mark.oracle

LIBRARIES = tiny.ROOT / ".venv-transformers-4"
TEXTS = ["the film was very good", "bad"]
LORA = LoRAConfig(rank=2)

# No base of RoPE is the default, since falling back to that is how transformers 4 misreads a newer config.
ROPE = {"rope_theta": 50.0}
GEMMA3 = GEMMA | AS_WRITTEN_BY_4["gemma3"] | ROPE | {"rope_local_base_freq": 20.0}
SCORE = {"id2label": {0: "score"}}
FIELDS = {
    "gpt2": {},
    "gpt_neox": {"num_attention_heads": 2, "rotary_pct": 0.5, "rotary_emb_base": 50},
    "llama": {"head_dim": 16, "tie_word_embeddings": True} | AS_WRITTEN_BY_4["llama 3"],
    **{kind: MODELS[kind][1] | ROPE for kind in ("smollm3", "mistral", "qwen2", "qwen3", "gemma2")},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": tiny.hf_fields("gemma3_text") | GEMMA3,
        "vision_config": tiny.VISION,
        "mm_tokens_per_image": 4,
    },
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "distilbert"), SCORE),
}


def letter_tokenizer():
    """It is byte-level BPE, since transformers 5 reads any Qwen2's tokenizer as that."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *"Ġabdefghilmnorstuvwy"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


class Transformers4:
    """Calls the functions of transformers_4.py in its process."""

    def __init__(self, process, folder):
        self._process = process
        self._folder = folder

    def call(self, *request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "transformers 4 has failed; its traceback is in the captured stderr"
        return json.loads(answer)

    def write(self, name, kind, fields, **tokenizer_options):
        letter_tokenizer().save(str(self._folder / "tokenizer.json"))
        options = tiny.tokenizer().special_tokens_map | {"chat_template": tiny.TEMPLATE} | tokenizer_options
        sizes = {} if "text_config" in fields else tiny.hf_fields(kind)
        self.call("write", self._folder / name, kind, sizes | fields, self._folder / "tokenizer.json", options)
        return self._folder / name

    def logits(self, folder, model, texts=TEXTS):
        """Of `texts` in one padded batch. Both versions of transformers must give them the ids that `model` does."""
        ids = self.call("read", folder, texts, self._folder / "logits.npy", bool(model.architecture.labels))
        chat = [{"role": "user", "content": texts[0]}]
        for tokenizer in (model.tokenizer, tiny.transformers.AutoTokenizer.from_pretrained(folder)):
            assert ids["texts"] == tokenizer(texts).input_ids, folder
            assert ids["chat"] == tokenizer.apply_chat_template(chat, return_dict=False), folder
        return np.load(self._folder / "logits.npy")


@pytest.fixture
def old(tmp_path):
    assert (LIBRARIES / "ready").exists(), f"run `make {LIBRARIES.name}/ready` first, as `make test` does"
    command = [sys.executable, "-P", tiny.ROOT / "tests/transformers_4.py"]
    environment = os.environ | {"PYTHONPATH": str(LIBRARIES), "USE_FLAX": "0", "USE_TF": "0"}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Transformers4(process, tmp_path)


def assert_close(name, found, expected):
    print(f"{name}: {abs(found - expected).max():.1e}")
    assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=name)


def check_family(old, kind):
    """A run's export, with other weights and another template than the input had."""
    source = old.write(kind, kind, FIELDS[kind])
    model = jaxrlhf.open_pretrained(source, chat_template=tiny.TEMPLATE + " good")
    params, export = tiny.params(model.architecture), source / "export"
    rows = model.tokenizer(TEXTS).input_ids
    jaxrlhf.save_pretrained(export, model, params)
    found = old.logits(export, model)[0]
    assert_close(kind, found, oracle.logits(oracle.load(export, bool(model.architecture.labels)), rows[0]))
    if not model.architecture.labels:
        assert_close(f"{kind}, ours", found, oracle.our_logits(model.architecture, params, rows)[0])


def check_adapter(old, source):
    model, params = jaxrlhf.load_pretrained(source, mesh=tiny.one_device())
    adapters = tiny.adapters(model.architecture, LORA)
    jaxrlhf.save_adapter(source / "adapter", model, adapters, LORA)
    rows = model.tokenizer(TEXTS).input_ids
    ours = oracle.our_logits(model.architecture, jaxrlhf.adapt(params, adapters, LORA), rows)[0]
    assert_close(f"{source.name}, adapter", old.logits(source / "adapter", model)[0], ours)


def check_reward_model(old, source):
    """Each text of a padded batch is scored at its EOS, where it was trained, though the base had no padding id."""
    model = as_reward_model(jaxrlhf.open_pretrained(source))
    params, export = tiny.params(model.architecture), source / "reward"
    jaxrlhf.save_pretrained(export, model, params)
    texts = [f"{text}</s>" for text in TEXTS]
    theirs = oracle.load(export, classifier=True)
    hidden = [theirs.base_model(oracle.torch.tensor([ids]))[0][0, -1] for ids in model.tokenizer(texts).input_ids]
    expected = np.stack(hidden) @ params["score"]["kernel"]
    batch = tiny.transformers.AutoTokenizer.from_pretrained(export)(texts, padding=True, return_tensors="pt")
    assert_close(f"{source.name}, in transformers 5", theirs(**batch).logits.numpy(), expected)
    assert_close(source.name, old.logits(export, model, texts), expected)


def check_smollm2(old, export):
    model, params = jaxrlhf.load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", mesh=tiny.one_device())
    jaxrlhf.save_pretrained(export, model, params)
    texts = ["In 1984 the café's films were, by and large, a delight.\n\n  Weren't they?"]
    assert_close("SmolLM2", old.logits(export, model, texts), old.logits(model.source.folder, model, texts))


@pytest.mark.hub
def test_exports_load_in_transformers_4(old, tmp_path):
    """It is one test so that the other process, which is slow to start, starts once however tests are distributed."""
    assert old.call("version").startswith("4.57.")
    assert FIELDS.keys() == FAMILIES.keys()
    for kind in FIELDS:
        check_family(old, kind)
    for kind in ("gpt2", "gemma3"):
        check_adapter(old, tmp_path / kind)
    no_padding = {"pad_token_id": None}
    check_reward_model(old, old.write("the tokenizer pads", "qwen2", no_padding))
    check_reward_model(old, old.write("it pads with EOS", "llama", no_padding, pad_token="</s>"))
    check_reward_model(old, old.write("nothing pads", "gpt2", no_padding, pad_token=None))
    check_reward_model(old, old.write("the config pads", "llama", {}, pad_token=None, unk_token="<pad>"))
    multimodal = FIELDS["gemma3"] | {"text_config": FIELDS["gemma3"]["text_config"] | no_padding}
    check_reward_model(old, old.write("multimodal", "gemma3", multimodal, pad_token="</s>"))
    check_smollm2(old, tmp_path / "smollm2")

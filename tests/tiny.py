"""Small models, tokenizers and runs for the tests. Nothing here needs PyTorch."""

import contextlib
import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import tokenizers
import transformers

import jaxrlhf
from jaxrlhf import Architecture, PPOConfig, Sequences
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.models.architecture import LayerKind, Rope
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.lora import init_adapters

ROOT = Path(__file__).parents[1]
PAD, BOS, EOS = 0, 1, 2
WORDS = ["good", "bad", "the", "film", "was", "very", "user", "assistant", "system", *"abcdefghijk"]
VOCAB = 3 + len(WORDS)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)

GPT2 = Architecture(VOCAB, 16, 32, layers=2, heads=2, kv_heads=2, head_size=8, context=64, stop_ids=(EOS,))
LLAMA = dataclasses.replace(
    GPT2, heads=4, norm="rms", activation="silu", gated_mlp=True, mlp_bias=False, tied=False,
    query_key_value_bias=False, attention_output_bias=False, learned_positions=False, pattern=(LayerKind(Rope(1e4)),),
)  # fmt: skip
PROMPTS = [[5], [6, 7, 8], [9, EOS, 10, 11, 12], [13, 14], [15, 16, 17, 18], [3], [4, 4, 4], [19, 20]]


def one_device():
    return jaxrlhf.make_mesh(1, 1, 1)


def params(architecture, seed=0, scale=0.3):
    """Every weight is random, biases and norms too, and large enough for the context to matter."""
    generator = np.random.default_rng(seed)

    def fill(path, x):
        return (path[-1].key == "scale") + scale * generator.standard_normal(x.shape, np.float32)

    return jax.tree.map_with_path(fill, param_shapes(architecture))


def config(**groups):
    defaults = {"sampling": {"max_new_tokens": 6}, "batch": {"prompts": 8}, "optimizer": {"learning_rate": 1e-2}}
    return PPOConfig(**{name: defaults.get(name, {}) | groups.get(name, {}) for name in defaults | groups})


def state(config, architecture=GPT2, mesh=None, *, moved=False, **options):
    """With `moved`, as if in mid-run: the policy differs from the reference, and the values from zero."""
    mesh = mesh or one_device()
    start = jaxrlhf.init_state(params(architecture), architecture, config, mesh=mesh, **options)
    if not moved:
        return start
    generator = np.random.default_rng(1)

    def nudge(x):
        return jax.device_put(np.asarray(x) + 0.1 * generator.standard_normal(x.shape, np.float32), x.sharding)

    return start.replace(**jax.tree.map(nudge, start.trainable))


def prompts():
    return Sequences.from_lists(PROMPTS)


def tokenizer(template=TEMPLATE, adds_bos=True):
    """One id for each word. Like SentencePiece, it drops the first word's leading space when it decodes."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *(f"▁{w}" for w in WORDS)])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def ids(text):
    return [3 + WORDS.index(word) for word in text.split()]


_DECODER = {
    "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 64,
}  # fmt: skip
_SHAPES = {
    "gpt2": {"n_embd": 16, "n_inner": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "resid_pdrop": 0.5},
    "distilbert": {"dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 64},
}


def hf_fields(kind):
    return {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS} | _SHAPES.get(
        kind, _DECODER
    )


def hf_config(kind, labels=None, **fields):
    config = transformers.AutoConfig.for_model(kind, **hf_fields(kind) | fields)
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.architectures = [type(config).__name__.replace("Config", "ForSequenceClassification")]
    return config


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def multimodal_config(**text_fields):
    text = hf_config("gemma3_text", **{"head_dim": 8} | text_fields)
    return transformers.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4)


def adapters(architecture, lora, seed=0):
    """LoRA's trained weights as if after training, with a classifier's head."""
    shapes = jax.eval_shape(lambda base: init_adapters(base, lora, jax.random.key(0)), param_shapes(architecture))
    if architecture.labels:
        shapes["score"] = param_shapes(architecture)["score"]
    generator = np.random.default_rng(seed)
    return jax.tree.map(lambda x: 0.3 * generator.standard_normal(x.shape, np.float32), shapes)


def write_model(folder, config, **tokenizer_options):
    config.save_pretrained(folder)
    tokenizer(**tokenizer_options).save_pretrained(folder)
    model = open_pretrained(folder)
    jaxrlhf.save_pretrained(folder, model, params(model.architecture))
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def read_json(path):
    return json.loads(path.read_text())


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_times(path):
    return [{key: x for key, x in row.items() if not key.startswith(("time/", "speed/"))} for row in read_jsonl(path)]


def run_settings(folder, model_folder):
    texts = ["the film", "the film was", "a", "very good", "b c d", "bad", "e f", "g h i", "j", "k a b"]
    write_jsonl(folder / "prompts.jsonl", [{"prompt": text, "topic": index} for index, text in enumerate(texts)])
    (folder / "my_rewards.py").write_text(
        "def goodness(completions):\n    return [c.count('good') for c in completions]\n"
    )
    return {
        "model": str(model_folder),
        "output_dir": str(folder / "run"),
        "steps": 4,
        "data": {"path": str(folder / "prompts.jsonl")},
        "rewards": [{"function": f"{folder / 'my_rewards.py'}:goodness"}],
        "sampling": {"max_new_tokens": 6},
        "batch": {"prompts": 4, "samples_per_prompt": 4, "epochs": 2, "minibatches": 2},
        "kl": {"coef": 0.05, "target": 6, "horizon": 100},
        "optimizer": {"learning_rate": 1e-2},
        "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
    }


@contextlib.contextmanager
def compilations():
    """Collects the names of the programs that JAX lowers, which it does before each compilation or cache look-up."""
    names = []

    def listen(event, _seconds, fun_name=None, **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

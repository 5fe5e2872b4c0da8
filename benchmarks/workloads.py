"""The work that every library is given, and the files that hold it."""

import concurrent.futures
import dataclasses
import json
import math
import random
from pathlib import Path

import jax
import numpy as np
import tokenizers
import transformers

import jaxrlhf
from jaxrlhf.io.pretrained import open_pretrained
from jaxrlhf.models.heads import param_shapes


def _llama(vocab, hidden, mlp, layers, heads, kv_heads, tied=True):
    return transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
    )


SHAPES = {
    "tiny": transformers.GPT2Config(vocab_size=512, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0),
    "distilgpt2": transformers.GPT2Config(n_layer=6),
    "distilgpt2-150k": transformers.GPT2Config(n_layer=6, vocab_size=150_000),
    "gpt2": transformers.GPT2Config(),
    "smollm2-135m": _llama(49152, 576, 1536, 30, 9, 3),
    "smollm2-135m-untied": _llama(49152, 576, 1536, 30, 9, 3, tied=False),
    "qwen2.5-0.5b": _llama(151936, 896, 4864, 24, 14, 2),
    "qwen2.5-1.5b": _llama(151936, 1536, 8960, 28, 12, 2),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """With a reference, one epoch, one minibatch and temperature 1."""

    peer: str
    model: str | None
    """None for random weights."""
    shape: str
    prompt_lengths: tuple[int, ...]
    algorithm: str = "ppo"
    samples_per_prompt: int = 1
    reward_model: bool = False
    """One of the policy's size; otherwise a function."""
    new_tokens: int = 32
    mean_new_tokens: int | None = None
    """With random weights, responses end by chance after this many tokens on average. Otherwise none ends early."""
    device: str = "cpu"
    """Where it runs when no workload is named."""


_RAGGED = (8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 72, 80, 96, 112, 128)
WORKLOADS = {
    "dense": Workload("trl-ppo", "distilbert/distilgpt2", "distilgpt2", (32,) * 16, reward_model=True),
    "ragged": Workload("trl-ppo", "distilbert/distilgpt2", "distilgpt2", _RAGGED, reward_model=True),
    "deep": Workload("tunix", None, "smollm2-135m-untied", (30,) * 8),
    "groups": Workload("trl-grpo", "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m", (128,) * 2, "grpo", 8),
}
for _size in ("0.5b", "1.5b"):
    _short = Workload("trl-grpo", None, f"qwen2.5-{_size}", (128,) * 16, "grpo", 8, new_tokens=128, device="gpu")
    WORKLOADS[f"short-{_size}"] = _short
    WORKLOADS[f"long-{_size}"] = dataclasses.replace(_short, new_tokens=1024, mean_new_tokens=200)

_WORDS = ("a", "story", "about", "music", "in", "winter")  # One token each, in every tokenizer used here.


def write_inputs(folder: Path, workload: Workload) -> None:
    """Writes `policy/`, any `reward/` and `prompts.jsonl`, which all libraries then read."""
    if workload.model is None:
        _write_skeleton(folder / "policy", SHAPES[workload.shape])
        policy = open_pretrained(folder / "policy")
        params = _random_like(param_shapes(policy.architecture))
        if workload.mean_new_tokens:
            _stop_by_chance(params, policy.architecture, workload.mean_new_tokens)
    else:
        policy, params = jaxrlhf.load_pretrained(workload.model)
    jaxrlhf.save_pretrained(folder / "policy", policy, params)
    if workload.reward_model:
        _write_reward_model(folder, policy, params)

    chooser = random.Random(0)
    prompts = ["".join(f" {word}" for word in chooser.choices(_WORDS, k=n)) for n in workload.prompt_lengths]
    assert tuple(map(len, policy.tokenizer(prompts).input_ids)) == workload.prompt_lengths
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def _write_reward_model(folder, policy, params):
    config = transformers.AutoConfig.from_pretrained(folder / "policy", num_labels=1)
    config.architectures = [type(config).__name__.replace("Config", "ForSequenceClassification")]
    config.save_pretrained(folder / "reward")
    policy.tokenizer.save_pretrained(folder / "reward")
    reward = open_pretrained(folder / "reward")
    score = _random_like(param_shapes(reward.architecture)["score"])
    jaxrlhf.save_pretrained(folder / "reward", reward, {"trunk": params["trunk"], "score": score})


def _random_like(shapes):
    """Each weight has a generator of its own, so that threads can fill a large model."""
    leaves, structure = jax.tree.flatten_with_path(shapes)

    def fill(index):
        path, leaf = leaves[index]
        noise = np.random.default_rng(index).standard_normal(leaf.shape, np.float32)
        return 0.02 * noise + (path[-1].key == "scale")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return structure.unflatten(list(pool.map(fill, range(len(leaves)))))


def _stop_by_chance(params, architecture, mean_length):
    """Changes a random Llama with a tied head so that it stops with probability 1 / `mean_length` at every token.

    The first feature of every embedding is made so large that it decides the norm of every hidden state. The other
    features then add almost nothing to a logit. The stop token's first feature is twice the others', and the last
    norm's scale turns that into the wanted odds.
    """
    large = 1024.0
    embeddings = params["trunk"]["tokens"]["embedding"]
    embeddings[:, 0] = large
    embeddings[architecture.stop_ids, 0] = 2 * large
    log_odds = math.log((architecture.vocab_size - 1) / (mean_length - 1))
    params["trunk"]["norm"]["scale"][0] = log_odds / (large * math.sqrt(architecture.hidden_size))


def _write_skeleton(folder: Path, config) -> None:
    """A config, and a tokenizer that needs no download: one word for each id."""
    words = ["<eos>", "<pad>", *_WORDS]
    words += [f"w{index}" for index in range(len(words), config.vocab_size)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"▁{w}" if w[0] != "<" else w: i for i, w in enumerate(words)}, "<pad>")
    )
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    config.update({"bos_token_id": None, "eos_token_id": 0})
    config.save_pretrained(folder)

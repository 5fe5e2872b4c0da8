"""How each model family's config fields and tensor names map onto the one decoder or encoder."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.layers import ACTIVATIONS

HFConfig = Mapping[str, Any]
"""A config as transformers 5 spells it, defaults filled in."""


@dataclasses.dataclass(frozen=True)
class Family:
    fields: Callable[[HFConfig], dict[str, Any]]
    """The arguments of `Architecture`."""
    only: Mapping[str, Any]
    """Config fields that change the maths, with the one value of each that is implemented."""
    prefix: str
    """Begins the trunk's tensor names, except in checkpoints of the bare trunk."""
    trunk: Mapping[str, str]
    """Our modules' names in transformers."""
    layer_prefix: str
    layer: Mapping[str, str]
    """The same within a layer. Modules with one name are consecutive parts of one fused tensor."""
    heads: Mapping[str, str] = dataclasses.field(default_factory=lambda: {"unembed": "lm_head", "score": "score"})
    inputs_first: bool = False
    """Whether the trunk's matrices are stored [in, out], as ours are."""
    buffers: tuple[str, ...] = ()
    """The endings of stored tensors that are not weights."""


GPT2 = Family(
    fields=lambda config: {
        "hidden_size": config["n_embd"],
        "mlp_size": config["n_inner"] or 4 * config["n_embd"],
        "layers": config["n_layer"],
        "heads": config["n_head"],
        "kv_heads": config["n_head"],
        "head_size": config["n_embd"] // config["n_head"],
        "context": config["n_positions"],
        "norm_epsilon": config["layer_norm_epsilon"],
        "activation": config["activation_function"],
    },
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    prefix="transformer.",
    trunk={"tokens": "wte", "positions": "wpe", "norm": "ln_f"},
    layer_prefix="h.",
    layer={
        "attention_norm": "ln_1",
        "attention/query": "attn.c_attn",
        "attention/key": "attn.c_attn",
        "attention/value": "attn.c_attn",
        "attention/output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp/up": "mlp.c_fc",
        "mlp/down": "mlp.c_proj",
    },
    inputs_first=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)

LLAMA = Family(
    fields=lambda config: {
        "hidden_size": config["hidden_size"],
        "mlp_size": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "kv_heads": config["num_key_value_heads"],
        "head_size": config["head_dim"],
        "context": config["max_position_embeddings"],
        "norm": "rms",
        "norm_epsilon": config["rms_norm_eps"],
        "activation": config["hidden_act"],
        "gated_mlp": True,
        "attention_bias": config["attention_bias"],
        "mlp_bias": config["mlp_bias"],
        "rope_theta": float(config["rope_parameters"]["rope_theta"]),
    },
    only={"rope_type": "default", "partial_rotary_factor": 1.0},
    prefix="model.",
    trunk={"tokens": "embed_tokens", "norm": "norm"},
    layer_prefix="layers.",
    layer={
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp/gate": "mlp.gate_proj",
        "mlp/up": "mlp.up_proj",
        "mlp/down": "mlp.down_proj",
    },
    buffers=(".rotary_emb.inv_freq",),
)

DISTILBERT = Family(
    fields=lambda config: {
        "hidden_size": config["dim"],
        "mlp_size": config["hidden_dim"],
        "layers": config["n_layers"],
        "heads": config["n_heads"],
        "kv_heads": config["n_heads"],
        "head_size": config["dim"] // config["n_heads"],
        "context": config["max_position_embeddings"],
        "causal": False,
        "norm_epsilon": 1e-12,
        "activation": config["activation"],
    },
    only={},
    prefix="distilbert.",
    trunk={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "norm": "embeddings.LayerNorm",
    },
    layer_prefix="transformer.layer.",
    layer={
        "attention/query": "attention.q_lin",
        "attention/key": "attention.k_lin",
        "attention/value": "attention.v_lin",
        "attention/output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp/up": "ffn.lin1",
        "mlp/down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    heads={"pooler": "pre_classifier", "score": "classifier"},
    buffers=(".position_ids",),
)

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "distilbert": DISTILBERT}


def family_of(config: HFConfig, name: str) -> Family:
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise InputError(f"{name}: model type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    return FAMILIES[kind]


def architecture_of(config: HFConfig, name: str) -> Architecture:
    """The shape that `config` describes. What would compute something else than transformers does is refused."""
    family = family_of(config, name)
    flat = {**config, **(config.get("rope_parameters") or {})}
    for field, value in {**family.only, "quantization_config": None}.items():
        if flat.get(field, value) != value:
            raise InputError(f"{name}: {field} = {flat[field]!r} in config.json is not supported")
    is_classifier = any(kind.endswith("ForSequenceClassification") for kind in config.get("architectures") or ())
    architecture = Architecture(
        vocab_size=config["vocab_size"],
        tied=config.get("tie_word_embeddings", False),
        labels=tuple(str(label) for _, label in sorted(config["id2label"].items())) if is_classifier else (),
        **family.fields(config),
    )
    if architecture.activation not in ACTIVATIONS:
        raise InputError(f"{name}: the activation {architecture.activation!r} in config.json is not supported")
    if not architecture.causal and not is_classifier:
        raise InputError(f"{name} is an encoder with no classification head, so it can neither write nor score")
    return architecture

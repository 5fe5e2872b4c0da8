"""How each model family's config fields and tensor names map onto the one decoder or encoder."""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from jaxrlhf.errors import InputError
from jaxrlhf.limits import MAX_MODEL_SIZES
from jaxrlhf.models.architecture import Architecture, LayerKind, Rope
from jaxrlhf.models.layers import ACTIVATIONS

HFConfig = Mapping[str, Any]
"""A config as transformers 5 spells it, defaults filled in."""
Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    fields: Callable[[HFConfig], Fields]
    """The arguments of `Architecture`."""
    only: Mapping[str, Any]
    """Config fields that change the maths, with the one value of each that is implemented."""
    prefix: str
    """Begins the trunk's tensor names, except in checkpoints of the bare trunk."""
    trunk: Mapping[str, str]
    """Our modules' names in transformers. Those that an architecture lacks are passed over."""
    layer_prefix: str
    layer: Mapping[str, str]
    """The same within a layer. Modules with one name are consecutive parts of one fused tensor."""
    heads: Mapping[str, str] = dataclasses.field(default_factory=lambda: {"unembed": "lm_head", "score": "score"})
    inputs_first: bool = False
    """Whether the trunk's matrices are stored [in, out], as ours are."""
    fused_by_head: bool = False
    """Whether a fused tensor holds its parts in turn for each head."""
    unused: str = r".*\.(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)"
    """A pattern of the stored tensors that are not this model's weights."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Other beginnings that checkpoints give the tensor names, and the usual ones."""
    untouched: tuple[str, ...] = ()
    """The beginnings of the tensors that text never passes through. An export holds them as they came."""
    nested_in: str | None = None
    """In a multimodal model, the module that is the language model."""

    def bare_name(self, name: str) -> str:
        """The one name for a tensor or module that checkpoints spell in several ways. It lacks the trunk's prefix."""
        for other, usual in self.renamed:
            if name.startswith(other):
                name = usual + name.removeprefix(other)
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return name.removeprefix(self.prefix)

    def stored_name(self, name: str) -> str:
        """What a checkpoint of the whole model calls a tensor of its language model."""
        is_nested = self.nested_in and not name.startswith(f"{self.heads['score']}.")
        return f"{self.nested_in}.{name}" if is_nested else name

    def loaded_name(self, name: str) -> str:
        """What transformers calls that tensor once the whole model is loaded, which is the name that PEFT goes by."""
        is_nested = self.nested_in and name.startswith(self.prefix)
        return f"{self.prefix}{self.nested_in}.{name.removeprefix(self.prefix)}" if is_nested else name

    def bare_weight(self, module: str) -> str:
        """The bare name of the weight of "tokens", "unembed" or "score". If it lacks that module, of no tensor."""
        return f"{self.trunk.get(module) or self.heads.get(module, '')}.weight"


def _shape(config: HFConfig) -> Fields:
    heads = config["num_attention_heads"]
    return {
        "hidden_size": config["hidden_size"],
        "mlp_size": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": heads,
        "head_size": config["hidden_size"] // heads,
        "context": config["max_position_embeddings"],
        "activation": config.get("hidden_activation") or config["hidden_act"],
    }


def _rope(settings: Mapping[str, Any]) -> Rope:
    rope = Rope(float(settings["rope_theta"]), settings.get("partial_rotary_factor") or 1.0)
    if settings["rope_type"] == "default":
        return rope
    if settings["rope_type"] == "linear":
        return dataclasses.replace(rope, slowdown=settings["factor"])
    if settings["rope_type"] == "llama3":
        low, high = (
            settings[f"{x}_freq_factor"] / settings["original_max_position_embeddings"] for x in ("low", "high")
        )
        return dataclasses.replace(rope, slowdown=settings["factor"], ramp=(low, high))
    raise InputError(f"rope_type = {settings['rope_type']!r} in config.json is not supported")


def _rotary(config: HFConfig, unlisted: str = "full_attention") -> Fields:
    """`unlisted` is the type of every layer if the config has no list."""
    count, ropes = config["num_hidden_layers"], config["rope_parameters"]
    windows = {"full_attention": None, "sliding_attention": config.get("sliding_window")}
    pattern = []
    for kind, rotates in zip(
        config.get("layer_types") or [unlisted] * count, config.get("no_rope_layers") or [1] * count, strict=False
    ):
        if kind not in windows:
            raise InputError(f"{kind!r} among the layer_types in config.json is not supported")
        pattern.append(LayerKind(_rope(ropes.get(kind, ropes)) if rotates else None, windows[kind]))
    return _shape(config) | {"learned_positions": False, "pattern": tuple(pattern)}


def _llama(config: HFConfig, unlisted: str = "full_attention") -> Fields:
    return _rotary(config, unlisted) | {
        "kv_heads": config["num_key_value_heads"],
        "head_size": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "norm": "rms",
        "norm_epsilon": config["rms_norm_eps"],
        "gated_mlp": True,
        "query_key_value_bias": config.get("attention_bias", False),
        "attention_output_bias": config.get("attention_bias", False),
        "mlp_bias": config.get("mlp_bias", False),
    }


def _gemma(config: HFConfig) -> Fields:
    return _llama(config) | {
        "norm": "rms_plus_one",
        "output_norms": True,
        "embedding_scale": math.sqrt(config["hidden_size"]),
        "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
        "attention_softcap": config["attn_logit_softcapping"],
        "logit_softcap": config["final_logit_softcapping"],
    }


def _bert(config: HFConfig) -> Fields:
    return _shape(config) | {
        "causal": False,
        "norm_epsilon": config["layer_norm_eps"],
        "token_types": config["type_vocab_size"],
    }


def _roberta(config: HFConfig) -> Fields:
    first = config["pad_token_id"] + 1
    return _bert(config) | {"first_position": first, "context": config["max_position_embeddings"] - first}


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
        **dict.fromkeys(("attention/query", "attention/key", "attention/value"), "attn.c_attn"),
        "attention/output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp/up": "mlp.c_fc",
        "mlp/down": "mlp.c_proj",
    },
    inputs_first=True,
)

LLAMA = Family(
    fields=_llama,
    only={"partial_rotary_factor": 1.0},
    prefix="model.",
    trunk={"tokens": "embed_tokens", "norm": "norm"},
    layer_prefix="layers.",
    layer={
        "attention_norm": "input_layernorm",
        "attention/query": "self_attn.q_proj",
        "attention/key": "self_attn.k_proj",
        "attention/value": "self_attn.v_proj",
        "attention/query_norm": "self_attn.q_norm",
        "attention/key_norm": "self_attn.k_norm",
        "attention/output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp/gate": "mlp.gate_proj",
        "mlp/up": "mlp.up_proj",
        "mlp/down": "mlp.down_proj",
    },
)
MISTRAL = dataclasses.replace(LLAMA, fields=lambda config: _llama(config, "sliding_attention"))
QWEN2 = dataclasses.replace(
    LLAMA, fields=lambda config: _llama(config) | {"query_key_value_bias": True, "attention_output_bias": False}
)
QWEN3 = dataclasses.replace(LLAMA, fields=lambda config: _llama(config) | {"query_key_norm": True})

GEMMA2 = dataclasses.replace(
    LLAMA,
    fields=_gemma,
    only={**LLAMA.only, "use_bidirectional_attention": False},
    layer={
        **LLAMA.layer,
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    fields=lambda config: _gemma(config) | {"query_key_norm": True},
    only={**GEMMA2.only, "attn_logit_softcapping": None},
    unused=rf"{LLAMA.unused}|(vision_tower|multi_modal_projector)\..*",
    renamed=(
        ("language_model.model.", "model."),
        ("model.language_model.", "model."),
        ("language_model.", ""),
        ("model.model.", "model."),
        ("model.vision_tower.", "vision_tower."),
        ("vision_tower.vision_model.", "vision_tower."),
    ),
)
GEMMA3_MULTIMODAL = dataclasses.replace(
    GEMMA3, untouched=("vision_tower.", "multi_modal_projector."), nested_in="language_model"
)

GPT_NEOX = Family(
    fields=lambda config: (
        _rotary(config)
        | {"norm_epsilon": config["layer_norm_eps"], "parallel_residual": config["use_parallel_residual"]}
        | dict.fromkeys(("query_key_value_bias", "attention_output_bias"), config["attention_bias"])
    ),
    only={},
    prefix="gpt_neox.",
    trunk={"tokens": "embed_in", "norm": "final_layer_norm"},
    layer_prefix="layers.",
    layer={
        "attention_norm": "input_layernorm",
        **dict.fromkeys(("attention/query", "attention/key", "attention/value"), "attention.query_key_value"),
        "attention/output": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp/up": "mlp.dense_h_to_4h",
        "mlp/down": "mlp.dense_4h_to_h",
    },
    heads={"unembed": "embed_out", "score": "score"},
    fused_by_head=True,
    renamed=(("lm_head.", "embed_out."),),
)

BERT = Family(
    fields=_bert,
    only={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    prefix="bert.",
    trunk={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
    },
    layer_prefix="encoder.layer.",
    layer={
        "attention/query": "attention.self.query",
        "attention/key": "attention.self.key",
        "attention/value": "attention.self.value",
        "attention/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    heads={"pooler": "bert.pooler.dense", "score": "classifier"},
    unused=r".*\.position_ids|cls\..*",
)
ROBERTA = dataclasses.replace(
    BERT,
    fields=_roberta,
    prefix="roberta.",
    heads={"pooler": "classifier.dense", "score": "classifier.out_proj"},
    unused=r".*\.position_ids|(pooler|lm_head)\..*",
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
        "pooler_activation": "relu",
        "activation": config["activation"],
    },
    only={},
    prefix="distilbert.",
    trunk=BERT.trunk,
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
    unused=r".*\.position_ids|vocab_(transform|layer_norm|projector)\..*",
)

FAMILIES = {
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "llama": LLAMA,
    "smollm3": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma2": GEMMA2,
    "gemma3": GEMMA3_MULTIMODAL,
    "gemma3_text": GEMMA3,
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "distilbert": DISTILBERT,
}


def check_sizes(config: HFConfig) -> None:
    """Of config.json as it is stored, since transformers itself makes a list as long as some of them."""
    for names, limit in MAX_MODEL_SIZES.items():
        for name in names:
            size = config.get(name)
            if size is not None and not (isinstance(size, int) and 1 <= size <= limit):
                raise InputError(f"{name} in config.json is {reprlib.repr(size)}, and must be from 1 to {limit:,}")
    for name, inner in config.items():
        if name.endswith("_config") and isinstance(inner, dict):
            check_sizes(inner)


def family_of(config: HFConfig) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(f"model type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise InputError("config.json has a quantization_config, and quantised weights are not supported")
    return FAMILIES[kind]


def describes_classifier(config: HFConfig) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def architecture_of(config: HFConfig) -> Architecture:
    """The shape that `config` describes. What would compute something else than transformers does is refused."""
    family = family_of(config)
    flat = {**config, **(config.get("rope_parameters") or {})}
    for field, value in {**family.only, "is_causal": True}.items():
        if flat.get(field) not in (value, None):
            raise InputError(f"{field} = {flat[field]!r} in config.json is not supported")
    is_classifier = describes_classifier(config)
    architecture = Architecture(
        vocab_size=config["vocab_size"],
        tied=config.get("tie_word_embeddings", False),
        labels=tuple(str(label) for _, label in sorted(config["id2label"].items())) if is_classifier else (),
        **family.fields(config),
    )
    if architecture.activation not in ACTIVATIONS:
        raise InputError(f"the activation {architecture.activation!r} in config.json is not supported")
    if not architecture.causal and not is_classifier:
        raise InputError("it is an encoder with no classification head, so it can neither write nor score")
    return architecture

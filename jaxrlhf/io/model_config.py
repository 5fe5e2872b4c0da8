"""Changes to a checkpoint's config.json: those that its tensors call for, and those that make it a reward model.

A change is a field of config.json with its new value. The same changes go to the config that is used here and to the
file that is exported, so the two cannot disagree.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import transformers

from jaxrlhf.io.families import check_sizes, describes_classifier
from jaxrlhf.io.weights import StoredWeights

Changes = dict[str, Any]

_NEW_PAD_TOKEN = "<|pad|>"
_TEXT_FIELDS = ("vocab_size", "pad_token_id", "tie_word_embeddings")
"""A multimodal config has these in its `text_config`."""


def changes_from_weights(stated: Mapping[str, Any], config: Any, weights: StoredWeights) -> Changes:
    """What the tensors say, where config.json is silent or out of date. `config` is transformers' reading of it."""
    changes: Changes = {}
    if rows := weights.replaced_rows(weights.family.bare_weight("tokens")):
        changes["vocab_size"] = rows  # The adapter was trained with added tokens.
    is_classifier = describes_classifier(stated)
    if is_classifier or (weights.adapter and weights.adapter.is_classifier):
        counted = is_classifier and ("id2label" in stated or "num_labels" in stated)
        count = config.num_labels if counted and not weights.adapter else weights.score_rows() or config.num_labels
        check_sizes({"num_labels": count})
        if not is_classifier or count != config.num_labels:
            changes |= classifier_changes(stated["model_type"], [f"LABEL_{index}" for index in range(count)])
    elif weights.is_tied and weights.has_own_head():
        changes["tie_word_embeddings"] = False
    return changes


def classifier_changes(model_type: str, labels: Sequence[str]) -> Changes:
    config_class = transformers.CONFIG_MAPPING[model_type].__name__
    return {
        "architectures": [config_class.replace("Config", "ForSequenceClassification")],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def reward_padding(config: Any, tokenizer: Any) -> tuple[str | None, Changes]:
    """The token that a reward model's tokenizer must pad with, if any, and the changes that make it the config's.

    transformers scores a text at its last token that is not padding. The token that ends every text, where the model
    is trained, must therefore not become the padding. If the tokenizer has no other, a new token is added.
    """
    if config.pad_token_id is not None:
        added = tokenizer.added_tokens_decoder.get(config.pad_token_id)
        return (added.content if added else None), {}
    token, index = tokenizer.pad_token, tokenizer.pad_token_id
    if token is None or token == tokenizer.eos_token or token in str(tokenizer.chat_template):
        extended = copy.deepcopy(tokenizer)
        extended.add_special_tokens({"pad_token": _NEW_PAD_TOKEN})
        token, index = extended.pad_token, extended.pad_token_id
    return token, {"pad_token_id": index, "vocab_size": max(config.vocab_size, index + 1)}


def text_config(config: Any, changes: Changes) -> Any:
    """A copy of transformers' config with `changes`. Of a multimodal model, it is that of the language model alone."""
    text = copy.deepcopy(config.get_text_config())
    for field in ("architectures", "id2label", "label2id", "problem_type", "dtype", "tie_word_embeddings"):
        if hasattr(config, field):
            setattr(text, field, getattr(config, field))
    text.update(changes)
    return text


def exported_config(stated: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """The input's config.json with `changes`, for float32 weights. All else keeps the input's own spelling.

    That matters because transformers 4 ignores what transformers 5 would write, such as `rope_parameters`.
    """
    # An export has its own weights' files, and none of the input's code.
    dropped = {"transformers_weights", "auto_map"} | ({"num_labels"} if "id2label" in changes else set())
    config = {field: copy.deepcopy(value) for field, value in stated.items() if field not in dropped}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] |= {field: changes[field] for field in _TEXT_FIELDS if field in changes}
        changes = {field: value for field, value in changes.items() if field != "vocab_size"}
    config |= changes
    if "dtype" not in config:
        config["torch_dtype"] = "float32"
    inner = [config[name] for name in ("text_config", "vision_config") if isinstance(config.get(name), dict)]
    for part in (config, *inner):
        part |= {field: "float32" for field in ("dtype", "torch_dtype") if field in part}
    return config

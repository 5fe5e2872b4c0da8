"""Writing a whole model as a Hugging Face folder."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, WEIGHTS_INDEX
from jaxrlhf.io.model_config import exported_config
from jaxrlhf.io.model_files import GENERATION_CONFIG, PROCESSOR_FILES, TOKENIZER_FILES, Files, to_json
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.staging import staged, write_arrays, write_files
from jaxrlhf.io.tensors import Tensor, flatten, stored_tensors

ADAPTER_FILES = (ADAPTER_WEIGHTS, GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES)
"""What an adapter's folder holds beside its config."""
_MODEL_FILES = (ADAPTER_CONFIG, WEIGHTS, WEIGHTS_INDEX, "model-*-of-*.safetensors", *ADAPTER_FILES)
"""Any of these that an earlier model left would be read as part of the new one."""


def save_pretrained(folder: str | Path, pretrained: Pretrained, params: PyTree, *, shard_bytes: int = 2**31) -> None:
    """Writes `params`, such as `state.policy`, with the config and tokenizer of `pretrained`, to a folder or gs://.

    Weights are stored in float32, since bfloat16 would round most of a fine-tuning away. A device holds one whole
    tensor at a time, and the host one file of about `shard_bytes`. Adapters that `adapt` put beside the weights are
    merged. Any model that the folder held is replaced. All hosts must call this; the first one writes.
    """
    weights = flatten(params)
    tensors = stored_tensors(pretrained.family, pretrained.architecture)
    _check_whole(tensors, weights)
    shards = _group(tensors, shard_bytes)
    names = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    if len(shards) == 1:
        names = [WEIGHTS]
    places: dict[str, str] = {}
    total_bytes = 0
    with staged(folder, CONFIG, _MODEL_FILES) as staging:
        for name, shard in zip(names, shards, strict=True):
            arrays = _gather(shard, weights, pretrained)
            if staging:
                if name == names[-1]:
                    arrays |= pretrained.weights.untouched()
                write_arrays(staging / name, arrays)
                places |= dict.fromkeys(arrays, name)
                total_bytes += sum(array.nbytes for array in arrays.values())
            del arrays  # Or the host would hold two files while it gathers the next.
        if staging:
            files = text_files(pretrained, with_config=True) | {CONFIG: _config(pretrained)}
            if len(shards) > 1:
                files[WEIGHTS_INDEX] = to_json({"metadata": {"total_size": total_bytes}, "weight_map": places})
            write_files(staging, files)


def text_files(pretrained: Pretrained, *, with_config: bool) -> Files:
    """The tokenizer with its chat template, and for a language model the ids that end a response."""
    files = pretrained.files.exported_tokenizer(pretrained.tokenizer, with_config=with_config)
    if not pretrained.architecture.labels:
        files |= pretrained.files.exported_generation_config(pretrained.architecture.stop_ids)
    return files


def _config(pretrained: Pretrained) -> bytes:
    config = exported_config(pretrained.files.config, pretrained.files.config_changes)
    if pretrained.source.commit:
        config |= {"base_model_name_or_path": pretrained.source.name, "base_model_revision": pretrained.source.commit}
    return to_json(config)


def _check_whole(tensors: Sequence[Tensor], weights: dict[str, PyTree]) -> None:
    missing = [path for tensor in tensors for path in tensor.paths if path not in weights]
    if missing and any(path.endswith("/lora_a") for path in weights):
        raise InputError(
            "these weights are LoRA adapters alone: pass adapt(state.reference, state.policy, config.lora) to save the "
            "merged model, or call save_adapter"
        )
    if missing:
        raise InputError(f"these weights are not this model's: they lack {missing[0]}")


def _gather(tensors: Sequence[Tensor], weights: dict[str, PyTree], pretrained: Pretrained) -> dict[str, np.ndarray]:
    """One file's tensors by their stored names, on the host. Every host takes part."""

    def on_host(name: str) -> np.ndarray:
        pair = [weights.get(f"{name.removesuffix('/kernel')}/lora_{x}") for x in "ab"]
        weight, first, second = hosts.fetch([weights[name], *pair])
        return weight.astype(np.float32, copy=False) if first is None else weight + first.astype(np.float32) @ second

    hosts.gather()  # If the last file could not be written, the other hosts must learn it now.
    new_rows = pretrained.hf_config.vocab_size - pretrained.architecture.vocab_size
    arrays = {}
    for tensor in tensors:
        array = tensor.join([on_host(name) for name in tensor.paths])
        if new_rows > 0 and tensor.paths == ("trunk/tokens/embedding",):  # A reward model's new padding token.
            array = np.pad(array, [(0, new_rows), (0, 0)])
        arrays[pretrained.family.stored_name(tensor.name)] = array
    return arrays


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(4 * math.prod(tensor.shape) for tensor in tensors)


def _group(tensors: Sequence[Tensor], shard_bytes: int) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = []
    for tensor in tensors:
        if not shards or _bytes([*shards[-1], tensor]) > shard_bytes:
            shards.append([])
        shards[-1].append(tensor)
    return shards

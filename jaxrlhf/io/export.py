"""Writing a Hugging Face folder."""

import copy
import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import PyTree

from jaxrlhf.io.hub import WEIGHTS, WEIGHTS_INDEX
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.tensors import Tensor, flatten, stored_tensors


def save_pretrained(folder: str | Path, pretrained: Pretrained, params: PyTree, *, shard_bytes: int = 2**31) -> None:
    """Writes `params`, such as `state.policy`, with the config and tokenizer of `pretrained`.

    Weights are stored in float32, since bfloat16 would round most of a fine-tuning away. The host holds one file of
    about `shard_bytes` at a time. A model already in `folder` is replaced only once all of the new one is written.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        staging = Path(name)
        _write_weights(staging, pretrained, params, shard_bytes)
        pretrained.tokenizer.save_pretrained(staging)
        config = copy.deepcopy(pretrained.hf_config)
        config.dtype = "float32"
        config.to_json_file(staging / "config.json")
        if generation := pretrained.source.read_json("generation_config.json"):
            (staging / "generation_config.json").write_text(json.dumps(generation, indent=2))
        stale = {*folder.glob(WEIGHTS), *folder.glob(WEIGHTS_INDEX), *folder.glob("model-*-of-*.safetensors")}
        written = {path.replace(folder / path.name) for path in list(staging.iterdir())}
        for path in stale - written:
            path.unlink()


def _write_weights(folder: Path, pretrained: Pretrained, params: PyTree, shard_bytes: int) -> None:
    weights, tensors = flatten(params), stored_tensors(pretrained.family, pretrained.architecture)
    shards = _group(tensors, shard_bytes)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        arrays = {
            tensor.name: tensor.join([np.asarray(weights[path], np.float32) for path in tensor.paths])
            for tensor in shard
        }
        safetensors.numpy.save_file(arrays, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(arrays, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(map(_bytes, tensors))}, "weight_map": files}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _bytes(tensor: Tensor) -> int:
    return 4 * math.prod(tensor.shape)


def _group(tensors: Sequence[Tensor], shard_bytes: int) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = []
    for tensor in tensors:
        if not shards or sum(map(_bytes, [*shards[-1], tensor])) > shard_bytes:
            shards.append([])
        shards[-1].append(tensor)
    return shards

"""Writing a Hugging Face folder."""

import contextlib
import copy
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.io.claim import key_value_store
from jaxrlhf.io.hub import WEIGHTS, WEIGHTS_INDEX
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.tensors import Tensor, flatten, stored_tensors


def save_pretrained(folder: str | Path, pretrained: Pretrained, params: PyTree, *, shard_bytes: int = 2**31) -> None:
    """Writes `params`, such as `state.policy`, with the config and tokenizer of `pretrained`, to a folder or gs://.

    Weights are stored in float32, since bfloat16 would round most of a fine-tuning away. A device holds one whole
    tensor at a time, and the host one file of about `shard_bytes`. Adapters that `adapt` put beside the weights are
    merged. All hosts must call this; the first one writes.
    """
    weights, tensors = flatten(params), stored_tensors(pretrained.family, pretrained.architecture)
    shards = _group(tensors, shard_bytes)
    names = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    files = dict(zip(names if len(shards) > 1 else [WEIGHTS], shards, strict=True))
    with staged(folder, "config.json") as staging:
        for name, shard in files.items():
            _write_shard(staging and staging / name, shard, weights)
        if staging is None:
            return
        if len(shards) > 1:
            places = {tensor.name: name for name, shard in files.items() for tensor in shard}
            write_json(staging / WEIGHTS_INDEX, {"metadata": {"total_size": _bytes(tensors)}, "weight_map": places})
        save_tokenizer(staging, pretrained)
        config = copy.deepcopy(pretrained.hf_config)
        config.dtype = "float32"
        if pretrained.source.commit:
            config.update(
                {"base_model_name_or_path": pretrained.source.name, "base_model_revision": pretrained.source.commit}
            )
        config.to_json_file(staging / "config.json")


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2))


def save_tokenizer(folder: Path, pretrained: Pretrained) -> None:
    """With its chat template, and for a language model the ids that end a response."""
    pretrained.tokenizer.save_pretrained(folder)
    if not pretrained.architecture.labels:
        generation = pretrained.source.read_json("generation_config.json")
        generation.pop("_from_model_config", None)  # Or transformers would take the ids in config.json instead.
        generation["eos_token_id"] = list(pretrained.architecture.stop_ids) or None
        write_json(folder / "generation_config.json", generation)


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _write_shard(path: Path | None, tensors: Sequence[Tensor], weights: dict[str, PyTree]) -> None:
    """Hosts with no `path` only help to gather the weights."""

    def on_host(name: str) -> np.ndarray:
        pair = [weights.get(f"{name.removesuffix('/kernel')}/lora_{x}") for x in "ab"]
        weight, first, second = hosts.fetch([weights[name], *pair])
        return weight.astype(np.float32, copy=False) if first is None else weight + first.astype(np.float32) @ second

    hosts.gather()  # If the last file could not be written, the other hosts must learn it now.
    arrays = {tensor.name: tensor.join([on_host(name) for name in tensor.paths]) for tensor in tensors}
    if path:
        save_arrays(path, arrays)


@contextlib.contextmanager
def staged(folder: str | Path, manifest: str) -> Iterator[Path | None]:
    """Gives the first host a local folder to fill, whose files then replace the model in `folder`.

    The old model stays until all of the new one is written. The `manifest`, without which nothing loads, leaves first
    and arrives last, so that a crash cannot leave a mixture that loads.
    """
    with hosts.together():
        if not hosts.is_first():
            yield None
            return
        remote, target = "://" in str(folder), epath.Path(folder)
        staging = Path(tempfile.mkdtemp()) if remote else Path(folder, ".unfinished")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            for pattern in (manifest, WEIGHTS, WEIGHTS_INDEX, "model-*-of-*.safetensors"):
                for stale in list(target.glob(pattern)):
                    stale.unlink()
            for path in sorted(staging.iterdir(), key=lambda path: path.name == manifest):
                _place(path, str(folder), remote)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _place(path: Path, folder: str, remote: bool) -> None:
    if path.is_dir():  # Named chat templates.
        for inner in list(path.iterdir()):
            _place(inner, f"{folder}/{path.name}", remote)
    elif remote:
        key_value_store(folder).write(path.name, path.read_bytes()).result()
    else:
        Path(folder).mkdir(exist_ok=True)
        path.replace(Path(folder, path.name))


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(4 * math.prod(tensor.shape) for tensor in tensors)


def _group(tensors: Sequence[Tensor], shard_bytes: int) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = []
    for tensor in tensors:
        if not shards or _bytes([*shards[-1], tensor]) > shard_bytes:
            shards.append([])
        shards[-1].append(tensor)
    return shards

"""Writing LoRA adapters as a folder that PEFT loads."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.export import ADAPTER_FILES, save_pretrained, text_files
from jaxrlhf.io.families import Family
from jaxrlhf.io.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from jaxrlhf.io.model_files import to_json
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.staging import matching_files, staged, write_arrays, write_files
from jaxrlhf.io.stored_adapter import KEY_PREFIX, LowRank, Replacement
from jaxrlhf.io.tensors import Tensor, flatten, stored_tensors
from jaxrlhf.models.heads import param_count
from jaxrlhf.models.lora import LoRAConfig, adapt


def export_result(
    output_dir: str, pretrained: Pretrained, base: PyTree, trained: PyTree, lora: LoRAConfig | None
) -> str:
    """Writes a run's `model/` and, with LoRA, its `adapter/`; returns the main one."""
    if lora:
        save_adapter(f"{output_dir}/adapter", pretrained, trained, lora)
        if not lora.merge:
            return f"{output_dir}/adapter"
    save_pretrained(f"{output_dir}/model", pretrained, adapt(base, trained, lora))
    return f"{output_dir}/model"


def export_bytes(pretrained: Pretrained, lora: LoRAConfig | None) -> int:
    """About what `export_result` writes. The run's own adapters are too small to count."""
    size = 0
    if lora and pretrained.weights.adapter:
        size += pretrained.weights.adapter.stored_bytes
    if not lora or lora.merge:
        size += 4 * param_count(pretrained.architecture) + pretrained.weights.untouched_bytes()
    return size


def save_adapter(folder: str | Path, pretrained: Pretrained, adapters: PyTree, config: LoRAConfig) -> None:
    """Writes `adapters`, such as a LoRA run's `state.policy`, with the tokenizer. All hosts must call this.

    If `pretrained` was itself an adapter, the two become one adapter on its base model, of their total rank.
    """
    if not any(path.endswith("/lora_a") for path in flatten(adapters)):
        raise InputError("these weights hold no LoRA adapters; call save_pretrained to save a whole model")
    low_rank, replacements = _starting_adapter(pretrained)
    scale = config.alpha / config.rank
    _add_trained(low_rank, replacements, pretrained, flatten(hosts.fetch(adapters)), scale)
    settings = _settings(pretrained, low_rank, replacements, scale)
    with staged(folder, ADAPTER_CONFIG, ADAPTER_FILES) as staging:
        if staging:
            _check_no_other_model(folder, pretrained)
            write_arrays(staging / ADAPTER_WEIGHTS, _arrays(low_rank, replacements, scale))
            write_files(staging, text_files(pretrained, with_config=False) | {ADAPTER_CONFIG: to_json(settings)})


def _check_no_other_model(folder: str | Path, pretrained: Pretrained) -> None:
    if matching_files(folder, [CONFIG]) and Path(folder).resolve() != pretrained.weights.base.folder.resolve():
        raise InputError(f"{folder} holds a model, which transformers would put the adapter on; choose another folder")


def _starting_adapter(pretrained: Pretrained) -> tuple[dict[str, LowRank], dict[str, Replacement]]:
    """The parts of the adapter that the model was opened with, if any, under the names that PEFT has for them now."""
    adapter, family = pretrained.weights.adapter, pretrained.family
    if not adapter:
        return {}, {}
    names = {family.bare_name(x.name): x.name for x in stored_tensors(family, pretrained.architecture)}

    def renamed[Part: (LowRank, Replacement)](parts: dict[str, Part]) -> dict[str, Part]:
        kept = {}
        for name, part in parts.items():
            if name.startswith(family.untouched):
                kept[name] = part
            elif name == family.bare_weight("unembed"):  # Its name depends on the version of transformers.
                if not pretrained.architecture.labels:
                    kept[name] = dataclasses.replace(part, module=part.module.rpartition(".")[2])
            elif name in names:
                kept[name] = dataclasses.replace(part, module=family.loaded_name(names[name]).rpartition(".")[0])
        return kept

    return renamed(adapter.low_rank), renamed(adapter.replacements)


def _add_trained(
    low_rank: dict[str, LowRank],
    replacements: dict[str, Replacement],
    pretrained: Pretrained,
    weights: dict[str, np.ndarray],
    scale: float,
) -> None:
    """Adds the trained `weights` to the parts of an adapter. A sum of low-rank changes is one of their total rank."""
    family = pretrained.family
    # PEFT copies a classifier's head by itself, and needs all of it, even an encoder's frozen pooler.
    whole = pretrained.weights.pooler()
    for tensor in stored_tensors(family, pretrained.architecture):
        name = family.bare_name(tensor.name)
        module, _, kind = family.loaded_name(tensor.name).rpartition(".")
        if tensor.paths[0] in weights:  # A classifier's head, which is trained whole.
            whole[name] = tensor.join([weights[path] for path in tensor.paths])
        if name in whole:
            replacements[name] = Replacement(module, kind, whole[name], is_copy=False)
            low_rank.pop(name, None)
        elif pairs := _trained_pairs(tensor, weights, scale):
            if name in low_rank:
                pairs.insert(0, (low_rank[name].a, low_rank[name].b))
            firsts, seconds = zip(*pairs, strict=True)
            low_rank[name] = LowRank(module, np.concatenate(firsts), np.concatenate(seconds, 1))


def _trained_pairs(tensor: Tensor, weights: dict[str, np.ndarray], scale: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """PEFT's A and B for each adapted part of a tensor. In a fused one, B is zero for the other parts' outputs."""
    modules = [path.removesuffix("/kernel") for path in tensor.paths]
    pairs = []
    for adapted in (module for module in modules if f"{module}/lora_a" in weights):
        second = scale * weights[f"{adapted}/lora_b"]
        fused = tensor.fuse([second if module == adapted else np.zeros_like(second) for module in modules])
        pairs.append((weights[f"{adapted}/lora_a"].T, fused.T))
    return pairs


def _arrays(low_rank: dict[str, LowRank], replacements: dict[str, Replacement], scale: float) -> dict[str, np.ndarray]:
    """The tensors by PEFT's keys. PEFT multiplies each product by `scale`, so that leaves B."""
    arrays = {}
    for change in low_rank.values():
        for letter, factor in (("A", change.a), ("B", change.b / scale)):
            ending = f"lora_embedding_{letter}" if change.is_embedding else f"lora_{letter}.weight"
            arrays[f"{KEY_PREFIX}{change.module}.{ending}"] = factor
    wrapped = {change.module for change in low_rank.values()}
    for replacement in replacements.values():
        module = f"{replacement.module}.base_layer" if replacement.module in wrapped else replacement.module
        arrays[f"{KEY_PREFIX}{module}.{replacement.kind}"] = replacement.array
    return arrays


def _settings(
    pretrained: Pretrained, low_rank: dict[str, LowRank], replacements: dict[str, Replacement], scale: float
) -> dict[str, Any]:
    """The content of adapter_config.json."""
    base = pretrained.weights.base
    ranks = _ranks(pretrained, low_rank)
    usual = statistics.mode(ranks.values())
    unusual = {target: rank for target, rank in ranks.items() if rank != usual}
    copies = {_target(name, part.module, pretrained.family) for name, part in replacements.items() if part.is_copy}
    wrapped = {_target(name, change.module, pretrained.family) for name, change in low_rank.items()}
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if pretrained.architecture.labels else "CAUSAL_LM",
        # From another working directory, a relative path would be taken for a hub id.
        "base_model_name_or_path": base.name if base.commit else str(base.folder),
        "revision": base.commit,
        "r": usual,
        "lora_alpha": scale * usual,
        "target_modules": sorted(ranks),
        "rank_pattern": unusual,
        "alpha_pattern": {target: scale * rank for target, rank in unusual.items()},
        "modules_to_save": sorted(copies - wrapped) or None,
        "fan_in_fan_out": pretrained.family.inputs_first,
        "inference_mode": True,
    }


def _ranks(pretrained: Pretrained, low_rank: dict[str, LowRank]) -> dict[str, int]:
    """The rank of each target. PEFT takes a target for every module whose name ends with it."""
    family = pretrained.family
    if pretrained.weights.adapter or family.nested_in:  # Layers may differ, or a vision tower has like modules.
        return {_target(name, change.module, family): len(change.a) for name, change in low_rank.items()}
    return {".".join(change.module.split(".")[-2:]): len(change.a) for change in low_rank.values()}


def _target(name: str, module: str, family: Family) -> str:
    """A name that fits one module alone. It leaves out the path to a vision tower, which versions spell differently."""
    if name.startswith(family.untouched):
        return name.partition(".")[2].rpartition(".")[0] or module
    return module

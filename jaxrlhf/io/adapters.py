"""Writing LoRA adapters as a folder that PEFT loads."""

from pathlib import Path

import numpy as np
from jaxtyping import PyTree

from jaxrlhf import hosts
from jaxrlhf.io.export import save_arrays, save_pretrained, save_tokenizer, staged, write_json
from jaxrlhf.io.pretrained import Pretrained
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
    """About what `export_result` writes. An adapter is too small to count."""
    return 0 if lora and not lora.merge else 4 * param_count(pretrained.architecture)


def save_adapter(folder: str | Path, pretrained: Pretrained, adapters: PyTree, config: LoRAConfig) -> None:
    """Writes `adapters`, such as a LoRA run's `state.policy`, with the tokenizer. All hosts must call this."""
    weights, arrays, ranks = flatten(hosts.fetch(adapters)), {}, {}
    for tensor in stored_tensors(pretrained.family, pretrained.architecture):
        module, name = tensor.name.removesuffix(".weight"), f"base_model.model.{tensor.name}"
        if tensor.paths[0] in weights:  # A classifier's head, which is trained whole.
            arrays[name] = tensor.join([weights[path] for path in tensor.paths])
        elif pair := _as_one_pair(tensor, weights):
            arrays |= {f"base_model.model.{module}.lora_{x}.weight": y for x, y in zip("AB", pair, strict=True)}
            ranks[".".join(module.split(".")[-2:])] = len(pair[0])
    fused = {module: rank for module, rank in ranks.items() if rank != config.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if pretrained.architecture.labels else "CAUSAL_LM",
        "base_model_name_or_path": pretrained.source.name,
        "revision": pretrained.source.commit,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "target_modules": sorted(ranks),
        "rank_pattern": fused,
        "alpha_pattern": {module: config.alpha * rank / config.rank for module, rank in fused.items()},
        "fan_in_fan_out": pretrained.family.inputs_first,
        "inference_mode": True,
    }
    with staged(folder, "adapter_config.json") as staging:
        if staging:
            save_arrays(staging / "adapter_model.safetensors", arrays)
            write_json(staging / "adapter_config.json", settings)
            save_tokenizer(staging, pretrained)


def _as_one_pair(tensor: Tensor, weights: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """PEFT's A [rank, in] and B [out, rank]. Adapters on the parts of a fused tensor become one of their total rank."""
    modules = [path.removesuffix("/kernel") for path in tensor.paths]
    adapted = [module for module in modules if f"{module}/lora_a" in weights]
    if not adapted:
        return None
    first = np.concatenate([weights[f"{module}/lora_a"].T for module in adapted])
    second = [tensor.fuse([weights[f"{own}/lora_b"] * (module == own) for module in modules]).T for own in adapted]
    return np.ascontiguousarray(first), np.ascontiguousarray(np.concatenate(second, 1))

"""Which of a checkpoint's tensors holds which of our weights, and how."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from jaxrlhf.io.families import Family
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_shapes


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One stored tensor, and the weights that it holds side by side."""

    name: str
    paths: tuple[str, ...]
    part_shape: tuple[int, ...]
    """Of each of those weights, less a table's padding."""
    transposed: bool
    groups: int = 1
    """The parts take turns this many times along the outputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (*self.part_shape[:-1], self.part_shape[-1] * len(self.paths))
        return shape[::-1] if self.transposed else shape

    def split(self, stored: np.ndarray) -> list[np.ndarray]:
        turns = (stored.T if self.transposed else stored).reshape(
            *self.part_shape[:-1], self.groups, len(self.paths), -1
        )
        return [turns[..., index, :].reshape(self.part_shape) for index in range(len(self.paths))]

    def fuse(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        leading = parts[0].shape[:-1]
        return np.stack([part.reshape(*leading, self.groups, -1) for part in parts], -2).reshape(*leading, -1)

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        joined = self.fuse([part[: self.part_shape[0]] for part in parts])
        return np.ascontiguousarray(joined.T if self.transposed else joined)


def stored_tensors(family: Family, architecture: Architecture) -> list[Tensor]:
    """The tensors that transformers writes for this model."""
    modules = {f"trunk/{ours}": family.prefix + theirs for ours, theirs in family.trunk.items()}
    for index in range(architecture.layers):
        prefix = f"{family.prefix}{family.layer_prefix}{index}."
        modules |= {f"trunk/layer_{index}/{ours}": prefix + theirs for ours, theirs in family.layer.items()}
    shapes = flatten(param_shapes(architecture))
    tensors: dict[str, Tensor] = {}
    for ours, theirs in (modules | dict(family.heads)).items():
        for kind in ("kernel", "embedding", "scale", "bias"):
            if (path := f"{ours}/{kind}") not in shapes:
                continue
            name, shape = f"{theirs}.{'bias' if kind == 'bias' else 'weight'}", shapes[path].shape
            if ours in ("trunk/tokens", "unembed"):
                shape = (architecture.vocab_size, *shape[1:])
            transposed = kind == "kernel" and not (family.inputs_first and ours in modules)
            paths = (*tensors[name].paths, path) if name in tensors else (path,)
            groups = architecture.heads if family.fused_by_head and len(paths) > 1 else 1
            tensors[name] = Tensor(name, paths, shape, transposed, groups)
    return list(tensors.values())


def flatten(params: PyTree) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")

"""Converting between a checkpoint's tensors and our weights, one tensor at a time."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import DTypeLike, PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.io.families import Family
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.placement import weight_shardings

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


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


def check_tensors(files: Sequence[Path], family: Family, architecture: Architecture) -> None:
    """Their names, shapes and types, from the files' headers."""
    _Index(files, family).check(stored_tensors(family, architecture), architecture)


def read_params(
    files: Sequence[Path], family: Family, architecture: Architecture, mesh: Mesh, dtype: DTypeLike
) -> PyTree:
    """Puts each tensor of checked files straight onto its devices."""
    abstract = param_shapes(architecture)
    shapes, shardings = flatten(abstract), flatten(weight_shardings(abstract, mesh))
    tensors, params = stored_tensors(family, architecture), {}
    index = _Index(files, family)
    for tensor in tensors:
        for path, part in zip(tensor.paths, tensor.split(index.read(tensor.name)), strict=True):
            padded = np.zeros(shapes[path].shape, dtype)
            padded[: len(part)] = part
            params[path] = jax.make_array_from_callback(padded.shape, shardings[path], padded.__getitem__)
    return traverse_util.unflatten_dict(params, sep="/")


class _Index:
    """The headers of a checkpoint's files, by tensor name without the trunk's prefix."""

    def __init__(self, files: Sequence[Path], family: Family) -> None:
        self.family = family
        self.entries: dict[str, tuple[Path, str, tuple[int, ...], str]] = {}
        for path in files:
            with self._open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    self.entries[self._bare(key)] = (path, key, tuple(header.get_shape()), header.get_dtype())

    def read(self, tensor: str) -> np.ndarray:
        path, key, *_ = self.entries[self._bare(tensor)]
        with self._open(path) as file:  # Closing unmaps it, so that the whole file never becomes resident.
            return file.get_tensor(key)

    def check(self, tensors: Sequence[Tensor], architecture: Architecture) -> None:
        for tensor in tensors:
            if self._bare(tensor.name) not in self.entries:
                raise InputError(f"the tensor {tensor.name} is missing")
            *_, shape, dtype = self.entries[self._bare(tensor.name)]
            if dtype not in _FLOAT_TYPES:
                raise InputError(f"{tensor.name} is {dtype}, and quantised weights are not supported")
            if shape != tensor.shape:
                raise InputError(f"{tensor.name} has shape {shape}, but config.json implies {tensor.shape}")
        table = f"{self.family.trunk['tokens']}.weight"
        for extra in sorted(self.entries.keys() - {self._bare(tensor.name) for tensor in tensors}):
            is_copy = (
                architecture.tied
                and extra == f"{self.family.heads.get('unembed')}.weight"
                and np.array_equal(self.read(extra), self.read(table))
            )
            if not is_copy and not re.fullmatch(self.family.unused, extra):
                raise InputError(f"the tensor {self.entries[extra][1]} has no place in this architecture")

    def _bare(self, tensor: str) -> str:
        for other, usual in self.family.renamed:
            tensor = usual + tensor.removeprefix(other) if tensor.startswith(other) else tensor
        tensor = tensor.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return tensor.removeprefix(self.family.prefix)

    def _open(self, path: Path) -> contextlib.AbstractContextManager[safetensors.safe_open]:
        try:
            return safetensors.safe_open(path, "np")
        except safetensors.SafetensorError as error:
            raise InputError(f"{path.name} is damaged: {error}") from error

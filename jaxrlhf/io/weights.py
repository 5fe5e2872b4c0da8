"""A checkpoint's weights as transformers would load them: the base model's tensors, with any adapter merged in."""

import contextlib
import functools
import math
import re
from collections.abc import Sequence

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import DTypeLike, PyTree

from jaxrlhf import hosts
from jaxrlhf.errors import InputError
from jaxrlhf.io.families import Family
from jaxrlhf.io.hub import ADAPTER_WEIGHTS, Source, about
from jaxrlhf.io.stored_adapter import StoredAdapter
from jaxrlhf.io.tensor_files import HubTensors, LocalTensors, check_float
from jaxrlhf.io.tensors import flatten, stored_tensors
from jaxrlhf.models.architecture import Architecture
from jaxrlhf.models.heads import param_shapes
from jaxrlhf.models.placement import weight_shardings

_VALUE_HEAD = "v_head."
"""TRL's PPO left its critic in the policy's checkpoint under this name. No logit depends on it."""


class StoredWeights:
    """The weights of `base`, and an `adapter` on them. Tensors go by the bare names of `Family.bare_name`."""

    def __init__(self, base: Source, family: Family, adapter: StoredAdapter | None, is_tied: bool) -> None:
        self.base = base
        self.family = family
        self.adapter = adapter
        self.is_tied = is_tied
        """Whether the base's config ties its output head to its embedding."""
        self._replacements = adapter.replacements if adapter else {}
        self._tokens = family.bare_weight("tokens")
        self._pooler = [family.bare_name(f"{family.heads['pooler']}.")] if "pooler" in family.heads else []
        self._head = family.bare_weight("unembed")

    def fingerprint(self) -> str:
        own = self.base.fingerprint(self.base.weight_names())
        return f"{own} {self.adapter.source.fingerprint([ADAPTER_WEIGHTS])}" if self.adapter else own

    def has_own_head(self) -> bool:
        """Whether the output head differs from the embedding, in which case transformers ignores the tie flag."""
        if self.adapter and self.adapter.unties_head:
            return True
        with contextlib.suppress(InputError):  # `check` reports it, if it lasts.
            tensors = self._without_download([self._tokens, self._head])
            if {self._tokens, self._head} <= tensors.entries.keys():
                return not tensors.are_equal(self._tokens, self._head)
        return False

    def score_rows(self) -> int | None:
        """The number of outputs of the stored classification head, if it can be seen."""
        name = self.family.bare_weight("score")
        if rows := self.replaced_rows(name):
            return rows
        with contextlib.suppress(InputError):  # `check` reports it, if it lasts.
            if entry := self._without_download([name]).entries.get(name):
                return next(iter(entry.shape), None)
        return None

    def replaced_rows(self, name: str) -> int | None:
        """The number of rows of a tensor that the adapter holds whole."""
        replacement = self._replacements.get(name)
        return next(iter(replacement.array.shape), None) if replacement else None

    def _without_download(self, wanted: Sequence[str]) -> LocalTensors | HubTensors:
        is_here = all((self.base.folder / name).is_file() for name in self.base.weight_names())
        return HubTensors(self.base, self.family, wanted) if self.base.commit and not is_here else self._stored()

    def _stored(self) -> LocalTensors:
        with about(self.base):
            return LocalTensors(self.base.weight_files(), self.family)

    def check(self, architecture: Architecture) -> LocalTensors:
        """Downloads the files if need be, and refuses them unless they hold exactly this architecture's tensors."""
        stored = self._stored()
        shapes = {name: stored.entries[name].shape for name in self._untouched_names(stored)}
        with about(self.adapter.source if self.adapter else self.base):
            for tensor in stored_tensors(self.family, architecture):
                name = self.family.bare_name(tensor.name)
                shapes[name] = self._shape(stored, name, tensor.name)
                if shapes[name] != tensor.shape:
                    raise InputError(f"{tensor.name} has shape {shapes[name]}, but config.json implies {tensor.shape}")
            self._check_leftovers(stored, shapes, architecture)
        return stored

    def _stored_as(self, stored: LocalTensors, name: str) -> str:
        """A checkpoint holds a tied embedding and head once, under either name."""
        twins = {self._tokens: self._head, self._head: self._tokens}
        if name in twins and name not in stored.entries and self.is_tied:
            return twins[name]
        return name

    def _shape(self, stored: LocalTensors, name: str, full_name: str) -> tuple[int, ...]:
        if name in self._replacements:
            return self._replacements[name].array.shape
        entry = stored.entries.get(self._stored_as(stored, name))
        if entry is None:
            raise InputError(f"the tensor {full_name} is missing")
        check_float(full_name, entry.dtype)
        return entry.shape

    def _check_leftovers(
        self, stored: LocalTensors, shapes: dict[str, tuple[int, ...]], architecture: Architecture
    ) -> None:
        """Refuses any tensor, of the base or the adapter, that the model would not use."""
        spare = {self._head} if architecture.labels or architecture.tied else set()
        keys = {name: entry.key for name, entry in stored.entries.items()}
        keys |= {name: f"{x.module}.{x.kind}" for name, x in self._replacements.items()}
        for name in sorted(keys.keys() - shapes.keys() - spare):
            if not name.startswith(_VALUE_HEAD) and not re.fullmatch(self.family.unused, name):
                raise InputError(f"the tensor {keys[name]} has no place in this architecture")
        if architecture.tied and not architecture.labels and self.has_own_head():
            raise InputError("its output head is not its embedding, which only the download has shown; try again")
        if not self.adapter:
            return
        for name, change in self.adapter.low_rank.items():
            if name not in shapes:
                raise InputError(f"the adapter of {change.module} has no place in the base model")
            self.adapter.check_fit(name, shapes[name])

    def _read(self, stored: LocalTensors, name: str) -> np.ndarray:
        if name in self._replacements:
            weight = self._replacements[name].array
        else:
            weight = stored.read(self._stored_as(stored, name))
        return self.adapter.merge(name, weight) if self.adapter else weight

    def load(self, architecture: Architecture, mesh: Mesh, dtype: DTypeLike) -> PyTree:
        """Puts each tensor straight onto its devices."""
        stored = self.check(architecture)
        abstract = param_shapes(architecture)
        shapes = flatten(abstract)
        shardings = flatten(weight_shardings(abstract, mesh))
        params = {}
        for tensor in stored_tensors(self.family, architecture):
            parts = tensor.split(self._read(stored, self.family.bare_name(tensor.name)))
            for path, part in zip(tensor.paths, parts, strict=True):
                padded = np.zeros(shapes[path].shape, dtype)
                padded[: len(part)] = part
                params[path] = jax.make_array_from_callback(padded.shape, shardings[path], padded.__getitem__)
        _ = self._frozen  # They are read now, since the files may be gone by the time of an export.
        return traverse_util.unflatten_dict(params, sep="/")

    @functools.cached_property
    def _frozen(self) -> dict[str, np.ndarray]:
        """By their stored names, the tensors that an export needs and a run's trained weights may lack."""
        beginnings = (*self.family.untouched, *self._pooler)
        if not beginnings or not hosts.is_first():
            return {}
        stored = self._stored()
        keys = {name: name for name in self._replacements} | {name: x.key for name, x in stored.entries.items()}
        return {key: self._read(stored, name) for name, key in keys.items() if name.startswith(beginnings)}

    def untouched(self) -> dict[str, np.ndarray]:
        """The tensors that text never passes through, such as a vision tower's, by their stored names."""
        return dict(self._frozen) if self.family.untouched else {}

    def pooler(self) -> dict[str, np.ndarray]:
        """The tensors of the layer before an encoder's score head, by their bare names."""
        return {self.family.bare_name(key): array for key, array in self._frozen.items()} if self._pooler else {}

    def untouched_bytes(self) -> int:
        """At most, which is in float32. It reads only the files' headers."""
        if not self.family.untouched:
            return 0
        stored = self._stored()
        return sum(4 * math.prod(stored.entries[name].shape) for name in self._untouched_names(stored))

    def _untouched_names(self, stored: LocalTensors) -> list[str]:
        return [name for name in stored.entries if name.startswith(self.family.untouched)]

"""The mesh, the rules from logical axes to mesh axes, and placing arrays."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, PartitionSpec
from jaxtyping import PyTree

from jaxrlhf.errors import InputError
from jaxrlhf.runtime import prepare_process

MESH_AXES = ("data", "fsdp", "tensor")
_AUTO = (AxisType.Auto,) * 3

Rules = Mapping[str, tuple[str, ...]]
Axes = Sequence[str | None]

DECODING: Rules = {"batch": ("data", "fsdp"), "vocab": ("tensor",), "heads": ("tensor",), "mlp": ("tensor",)}
"""Weights are whole across `fsdp`: they are gathered once a rollout, not once a token."""
TRAINING: Rules = {**DECODING, "embed": ("fsdp",)}


def make_mesh(
    data: int | None = None, fsdp: int | None = None, tensor: int | None = None, *, devices: Sequence[Any] | None = None
) -> Mesh:
    """A (data, fsdp, tensor) mesh.

    The devices that the given sizes leave over go to the first of fsdp, data and tensor that is not given; any other
    size that is not given is 1. With all three given, the mesh takes the first data x fsdp x tensor devices.
    """
    prepare_process()  # This is where a program that calls the pure functions usually starts JAX.
    devices = jax.devices() if devices is None else devices
    shape = mesh_shape(data, fsdp, tensor, len(devices))
    devices = devices[: math.prod(shape)]
    if len({device.process_index for device in devices}) < jax.process_count():
        raise InputError(f"mesh: {len(devices)} device(s) would leave some of the {jax.process_count()} hosts out")
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:  # `jax.make_mesh` takes one slice only.
        return Mesh(np.array(devices).reshape(shape), MESH_AXES, axis_types=_AUTO)
    return jax.make_mesh(shape, MESH_AXES, axis_types=_AUTO, devices=devices)


def mesh_shape(data: int | None, fsdp: int | None, tensor: int | None, devices: int) -> tuple[int, ...]:
    sizes = {"fsdp": fsdp, "data": data, "tensor": tensor}
    given = math.prod(size or 1 for size in sizes.values())
    free = next((axis for axis, size in sizes.items() if size is None), None)
    if given > devices or (free and devices % given):
        asked = " x ".join(f"{axis} {sizes[axis]}" for axis in MESH_AXES if sizes[axis])
        raise InputError(f"mesh: {asked} does not fit the {devices} device(s)")
    if free:
        sizes[free] = devices // given
    return tuple(sizes[axis] or 1 for axis in MESH_AXES)


def abstract_mesh(shape: Sequence[int], platform: str, device_kind: str = "") -> AbstractMesh:
    """A mesh of devices that need not be here, for planning and lowering."""
    device = AbstractDevice(device_kind=device_kind, num_cores=1, platform=platform)
    return AbstractMesh(tuple(shape), MESH_AXES, _AUTO, abstract_device=device)


def platform() -> str:
    """What is being traced for: "cpu", "gpu" or "tpu"."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def on_mesh_of(tree: PyTree) -> contextlib.AbstractContextManager[Any]:
    """While tracing, makes `constrain` use the mesh that holds `tree`."""
    return jax.sharding.use_abstract_mesh(jax.typeof(jax.tree.leaves(tree)[0]).sharding.mesh)


def shard_count(axis: str, mesh: Mesh | AbstractMesh | None = None, rules: Rules = TRAINING) -> int:
    """Into how many parts `mesh`, by default the current one, cuts a logical axis."""
    sizes = (mesh or jax.sharding.get_abstract_mesh()).shape
    return math.prod(sizes.get(name, 1) for name in rules.get(axis, ()))


def partition(shape: Sequence[int], axes: Axes, mesh: Mesh | AbstractMesh, rules: Rules = TRAINING) -> PartitionSpec:
    """The spec of an array whose leading dimensions are `axes`. What the mesh does not divide stays whole."""
    entries: list[Any] = []
    for size, axis in zip(shape, axes, strict=False):
        names = rules.get(axis, ()) if axis and size % shard_count(axis, mesh, rules) == 0 else ()
        entries.append(tuple(name for name in names if mesh.shape.get(name, 1) > 1) or None)
    # This is how jit spells the specs that it returns; under another spelling the second step would compile again.
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def constrain(tree: PyTree, *axes: str | None, rules: Rules = TRAINING) -> PyTree:
    """Shards the leading dimensions of every array in `tree` by their logical `axes`, on the current mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, partition(x.shape, axes, mesh, rules)), tree)

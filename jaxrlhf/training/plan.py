"""Choosing the mesh and memory settings that were left open, and saying whether the run fits."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.models.heads import param_count, param_shapes
from jaxrlhf.ppo.memory import Memory, estimate_memory, numbers_per_device
from jaxrlhf.sharding import abstract_mesh, mesh_shape, shard_count
from jaxrlhf.training.config import MeshConfig, RunConfig
from jaxrlhf.training.hardware import GB, Hardware

_HEADROOM = 0.85
"""The share of a device that an estimate may fill: it can be a fifth off, and the runtime needs some too."""
_SYSTEM_DISK = 20 * GB


@dataclasses.dataclass(frozen=True)
class Plan:
    config: RunConfig
    """With nothing left open."""
    hardware: Hardware
    memory: Memory
    disk: float
    """For the system, the downloads, the export, and checkpoints unless they go to a bucket."""

    @property
    def fits(self) -> bool:
        return self.memory.peak <= _HEADROOM * self.hardware.memory

    def describe(self) -> str:
        compute, hardware = self.config.compute, self.hardware
        lines = [
            "mesh: " + " x ".join(f"{axis} {size}" for axis, size in self.config.mesh),
            f"compute: {compute.dtype}, {compute.microbatch_tokens} tokens a pass, remat {str(compute.remat).lower()}",
        ]
        for title, parts in zip(("always held", "in the rollout", "in the update"), self.memory, strict=True):
            lines += [f"{title}:", *(f"  {name:<22}{size / GB:8.2f} GB" for name, size in parts.items() if size)]
        verdict = "fits" if self.fits else "does not fit"
        lines.append(
            f"peak: {self.memory.peak / GB:.2f} GB per device, of {hardware.memory / GB:.1f} GB less "
            f"{1 - _HEADROOM:.0%} headroom: {verdict}"
        )
        return "\n".join([*lines, f"disk: {math.ceil(self.disk / GB)} GB per host"])


def make_plan(
    config: RunConfig,
    policy: Pretrained,
    critic: Pretrained | None,
    reward_models: Sequence[Pretrained],
    prompt_width: int,
    hardware: Hardware,
) -> Plan:
    """The fastest choice that fits, or else the smallest."""
    plans, downloads = [], sum(model.stored_bytes for model in (policy, critic, *reward_models) if model)
    for choice in _choices(config, hardware):
        mesh = abstract_mesh(tuple(choice.mesh.model_dump().values()), hardware.platform)
        memory = estimate_memory(
            policy.architecture, choice.ppo, prompt_width, mesh, critic.architecture if critic else None
        )
        frozen = sum(numbers_per_device(param_shapes(model.architecture), mesh) for model in reward_models)
        memory.held["reward models"] = jnp.dtype(choice.dtype).itemsize * frozen
        checkpoint = (memory.held["weights"] + memory.held["optimiser"]) * mesh.shape["fsdp"] * mesh.shape["tensor"]
        checkpoints = 0 if "://" in config.output_dir else (config.checkpoint.keep + 1) * checkpoint
        disk = _SYSTEM_DISK + downloads + 4 * param_count(policy.architecture) + checkpoints
        plans.append(Plan(choice, hardware, memory, disk))
        if plans[-1].fits:
            return plans[-1]
    return min(plans, key=lambda plan: plan.memory.peak)


def _choices(config: RunConfig, hardware: Hardware) -> Iterator[RunConfig]:
    """From fastest to leanest, changing only what the config leaves open."""
    given, compute = config.mesh, config.compute
    tensors = (1, 2, 4, 8) if given.tensor is None and None in (given.data, given.fsdp) else (given.tensor,)
    meshes, problems = [], []
    for tensor in tensors:
        try:
            mesh = abstract_mesh(mesh_shape(given.data, given.fsdp, tensor, hardware.devices), hardware.platform)
            config.batch.check_divides(config.batch.rows, shard_count("batch", mesh))
            meshes.append(mesh)
        except InputError as error:
            problems.append(error)
    if not meshes:
        raise problems[0]
    for divisor in (1, 4) if compute.microbatch_tokens is None else (1,):
        for mesh in meshes:
            with jax.sharding.use_abstract_mesh(mesh):
                resolved = config.resolved()
            for remat in (False, True) if compute.remat is None else (compute.remat,):
                changes = {"remat": remat, "microbatch_tokens": resolved.microbatch_tokens // divisor}
                groups = {"mesh": MeshConfig(**mesh.shape), "compute": resolved.compute.model_copy(update=changes)}
                yield resolved.model_copy(update=groups)

"""The devices that a run is planned for."""

import dataclasses
import re

import jax
import psutil

from jaxrlhf import hosts
from jaxrlhf.errors import InputError

GB = 2**30

_TPUS = {"v4": (32, 2), "v5e": (16, 1), "v5litepod": (16, 1), "v5p": (95, 2), "v6e": (32, 1)}
"""Memory per chip, and how much each chip adds to the number in a slice's name."""
_GPUS = {"l4": 22, "a100-40": 40, "a100-80": 80, "h100": 79, "h200": 140}
_GPU_SHARE = 0.75  # What JAX takes of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: str
    devices: int
    memory: float
    """The bytes that JAX can use on each device."""

    @classmethod
    def here(cls) -> "Hardware":
        """With the least memory of any host, so that all plan alike."""
        stats = jax.local_devices()[0].memory_stats() or {}
        memory = stats.get("bytes_limit") or psutil.virtual_memory().total / jax.local_device_count()
        return cls(jax.default_backend(), jax.device_count(), min(hosts.gather(memory)))

    @classmethod
    def named(cls, name: str) -> "Hardware":
        """A TPU slice such as v6e-32, GPUs such as 8xh100, or any GPUs by their memory, such as 4x48gb."""
        if (match := re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower())) and match[1] in _TPUS:
            memory, per_chip = _TPUS[match[1]]
            return cls("tpu", max(int(match[2]) // per_chip, 1), memory * GB)
        if (match := re.fullmatch(r"([1-9]\d*)x((\d+)gb|.+)", name.lower())) and (match[3] or match[2] in _GPUS):
            return cls("gpu", int(match[1]), _GPU_SHARE * int(match[3] or _GPUS[match[2]]) * GB)
        raise InputError(
            f"unknown hardware {name!r}: name a TPU slice ({', '.join(f'{kind}-N' for kind in _TPUS)}) or GPUs "
            f"({', '.join(f'Nx{kind}' for kind in _GPUS)}, or by memory as in 4x48gb)"
        )

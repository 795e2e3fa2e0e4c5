"""The share of this machine that the job was given. Ray alone would take all of it."""

import os
from collections.abc import Collection
from pathlib import Path

import joblib
import psutil
import torch

from arena.engine.stages.execution import Request
from arena.training.devices import why_no_gpu

_CONTAINER_MEMORY = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _slurm(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def cores() -> int:
    own: int = joblib.cpu_count()  # It knows affinity and containers' quotas.
    return min(own, _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or own)


def memory() -> int:
    """It is given in bytes."""
    limits = [file.read_text().strip() for file in map(Path, _CONTAINER_MEMORY) if file.is_file()]
    slurm = 2**20 * (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cores())
    whole = psutil.virtual_memory().total
    return min(whole, slurm or whole, *(int(limit) for limit in limits if limit.isdecimal()))


def gpus() -> int:
    """Only those that torch can use count. Ray would count them for a torch without CUDA too."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_name(requests: Collection[Request]) -> str:
    """Name what these requests run on here, with the cause if no GPU can be used."""
    if not gpus():
        return f"the CPU (no GPU: {why_no_gpu()})"
    if not any(request.gpu for request in requests):
        return "the CPU"
    return torch.cuda.get_device_name() + " and the CPU" * any(not r.gpu for r in requests)


def slots(cpus: float, gpus: float, requests: Collection[Request]) -> int:
    """The most stages that a node of this size runs at once."""
    return max(int(min(cpus / r.cpu, gpus / r.gpu if r.gpu else cpus)) for r in requests)

"""The share of this machine that the job was given. Ray alone would take all of it."""

import os
from pathlib import Path

import joblib
import psutil
import torch

_CONTAINER_MEMORY = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _slurm(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def cores() -> int:
    own: int = joblib.cpu_count()  # It knows affinity and containers' quotas.
    return min(own, _slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or own)


def memory() -> int:
    """In bytes."""
    limits = [file.read_text().strip() for file in map(Path, _CONTAINER_MEMORY) if file.is_file()]
    slurm = 2**20 * (_slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cores())
    whole = psutil.virtual_memory().total
    return min(whole, slurm or whole, *(int(limit) for limit in limits if limit.isdecimal()))


def gpus() -> int:
    """Those that torch can use. Ray counts them even where torch was built without CUDA."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0

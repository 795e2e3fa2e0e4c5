"""Printing what each device is, and how it did."""

import platform
import time

import torch

from arena import __version__
from arena.doctor.trials import Trials
from arena.errors import explain
from arena.seeding import stream
from arena.training import devices


def examine_machine() -> bool:
    """Whether every device passed."""
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    print(f"arena {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"torch {torch.__version__} ({cuda})")
    print(f"\ncpu: {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}")
    passed = [examine(torch.device("cpu"))]
    if not torch.cuda.is_available():
        print(f"\nNo GPU that torch can use: {devices.why_no_gpu()}")
        return all(passed)
    return all([*passed, *map(examine_gpu, range(torch.cuda.device_count()))])


def examine_gpu(index: int) -> bool:
    print(f"\ncuda:{index}: ", end="")
    try:
        with torch.cuda.device(index):
            free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
            print(f"{torch.cuda.get_device_name()}, {free:.1f} of {total:.1f} GiB free")
            passed = examine(devices.GPU)
            print(f"  Most memory used: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
            devices.free_gpu_cache()
    except RuntimeError as error:  # It is full, taken by another process, or broken.
        print(f"FAILED  {explain(error)}")
        return False
    return passed


def examine(device: torch.device) -> bool:
    """It stops at the first failure, since each trial uses what the earlier ones made."""
    for name, trial in Trials(device).in_order().items():
        start = time.monotonic()
        try:
            with stream("doctor", name):
                finding = trial()
        except Exception as error:
            print(f"  FAILED  {name:14} {explain(error)}", flush=True)
            return False
        print(f"  ok      {name:14} {time.monotonic() - start:5.1f} s  {finding}", flush=True)
    return True

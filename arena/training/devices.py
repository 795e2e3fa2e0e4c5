"""What a device has room for, and what state an error has left it in."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from arena.seeding import stream

GPU = torch.device("cuda")
# Only torch's GPU allocator has an error type. The driver, cuBLAS, cuDNN and the CPU's use text.
_NO_MEMORY = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "DefaultCPUAllocator")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    )


def gpu_is_broken() -> bool:
    """After an illegal access or a failed assertion, every CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def free_gpu_cache() -> None:
    """Give back what torch keeps for reuse, which other processes on the GPU cannot have."""
    if torch.cuda.is_initialized() and not gpu_is_broken():
        gc.collect()  # Tracebacks and modules hold tensors in cycles.
        torch.cuda.empty_cache()


def spare_bytes(gpu: torch.device) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return int(torch.cuda.mem_get_info(gpu)[0] + cached)


def bytes_per_image(forward: Callable[[int], object]) -> int:
    """What `forward(count)` keeps for the backward pass, for each further image."""

    def kept(count: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            forward(count)
        return sum(storage.nbytes() for storage in storages.values())

    # The weights are in both totals. The stream keeps the caller's random draws as they were.
    with stream("measuring"), torch.enable_grad():
        return max(1, (kept(4) - kept(2)) // 2)

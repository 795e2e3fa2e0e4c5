"""Why torch has no GPU, what a device has room for, and what an error has done to it."""

import gc
import re
from collections.abc import Callable

import torch
from torch import Tensor

from arena.seeding import stream

GPU = torch.device("cuda")
# Only torch's GPU allocator has an error type, so the others are known by their text.
_NO_MEMORY = re.compile(
    r"""out\ of\ memory | DefaultCPUAllocator | bad_alloc
    # NVIDIA's libraries allocate for themselves, and report a refusal under almost any status.
    | \bCU(BLAS|DNN|FFT|RAND|SOLVER|SPARSE)_(?!\w*(INVALID|BAD_PARAM))
    # torch skips each of cuDNN's algorithms that has no room, until none is left.
    | [Uu]nable\ to\ find\ (an\ engine|a\ valid\ cuDNN)
    """,
    re.VERBOSE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether more room may cure the error. A wrong yes costs one retry, and a wrong no costs the
    stage's checkpoint."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )


def why_no_gpu() -> str:
    """Call it where `torch.cuda.is_available()` is false, which hides the cause."""
    if not torch.version.cuda:
        return "this torch was built without CUDA"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = re.split(r"\. |\n", str(error))[0]
        if "too old" in cause:
            cause += (
                f" for this torch's CUDA {torch.version.cuda}; update the driver, or install a "
                "torch that was built for an older CUDA"
            )
        return cause
    return "torch sees none"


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

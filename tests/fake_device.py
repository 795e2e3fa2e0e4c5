"""A second device without a GPU: tensors that claim to be elsewhere, and compute on the CPU.

As on CUDA, an operation refuses to mix the two devices, except for scalars, copies and indices.
It can also run out of memory, and an index out of range breaks it for good.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from arena.training import devices

ELSEWHERE = torch.device("meta")
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero)
# As c10/cuda words them.
NO_MEMORY = (
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 7.79 GiB of "
    "which 3.50 MiB is free. Including non-PyTorch memory, this process has 7.70 GiB memory in use."
)
ASSERTED = (
    "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported "
    "at some other API call, so the stacktrace below might be incorrect."
)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=ELSEWHERE, **layout
        )
        self.held = held
        return self

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside FakeDevice")


class FakeDevice(TorchDispatchMode):
    syncs = 0
    """How often the host has waited for a value."""
    capacity, used, peak, refusals = 2**40, 0, 0, 0
    broken, emptied = False, 0

    def synchronize(self):
        if self.broken:
            raise torch.AcceleratorError(ASSERTED)

    def empty_cache(self):
        self.synchronize()
        self.emptied += 1

    def _allocate(self, tensor):
        storage = tensor.untyped_storage()
        if not hasattr(storage, "counted"):
            if self.used + storage.nbytes() > self.capacity:
                self.refusals += 1
                raise torch.OutOfMemoryError(NO_MEMORY)
            storage.counted = weakref.finalize(storage, self._count, -storage.nbytes())
            self._count(storage.nbytes())
        return Remote(tensor)

    def _count(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operation = dict(kwargs or {}), func.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        remote = any(isinstance(tensor, Remote) for tensor in tensors)
        if remote and operation is not aten.copy_:
            checked = [args[0], *args[2:3]] if operation in _INDEXING else tensors
            if any(not isinstance(tensor, Remote) and tensor.ndim for tensor in checked):
                raise RuntimeError(f"{func} got tensors on two devices")
        stays = kwargs["device"] == ELSEWHERE if kwargs.get("device") else remote
        self.syncs += remote and (operation in _READS or not stays)
        held_args, held_kwargs = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        if kwargs.get("device"):
            held_kwargs["device"] = torch.device("cpu")
        if remote or stays:
            self.synchronize()
        try:
            result = func(*held_args, **held_kwargs)
        except IndexError:
            self.broken = remote
            self.synchronize()
            raise
        if not stays or (operation is aten.copy_ and not isinstance(args[0], Remote)):
            return result
        result = tree_map_only(torch.Tensor, self._allocate, result)
        return (
            return_and_correct_aliasing(func, args, kwargs, result) if result is not None else None
        )


def pretend_cuda(gpu, device=ELSEWHERE, assign=setattr):
    """Have torch.cuda answer for `gpu`, a FakeDevice, and stages with a GPU compute on `device`."""
    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda: "Simulated",
        "get_rng_state": lambda: None,
        "synchronize": gpu.synchronize,
        "empty_cache": gpu.empty_cache,
        "mem_get_info": lambda _=None: (gpu.capacity - gpu.used, gpu.capacity),
        "memory_reserved": lambda _=None: gpu.used,
        "max_memory_allocated": lambda: gpu.peak,
        "memory_allocated": lambda _=None: gpu.used,
    }
    for name, answer in answers.items():
        assign(torch.cuda, name, answer)
    assign(torch.accelerator, "is_available", lambda: False)  # Optimizers would ask the driver.
    assign(devices, "GPU", device)

"""Finding the tensors in whatever a model or a layer returns."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Outputs = dict[str, Tensor]
"""Tensors are named by their dotted keys or positions. A lone tensor has the empty name."""
_DEEPEST = 6


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((str(key), member) for key, member in value.items())
    elif isinstance(value, tuple | list):
        keys = getattr(value, "_fields", range(len(value)))
        yield from zip(map(str, keys), value, strict=True)
    elif is_dataclass(value):
        yield from ((field.name, getattr(value, field.name)) for field in fields(value))
    elif hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
        yield from ((key, member) for key, member in vars(value).items() if key[0] != "_")


def tensors_in(value: Any, depth: int = 0) -> Outputs:
    """Arrays, lists of numbers and bytes count too, since they can be sent as well."""
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    elif isinstance(value, list) and _holds_numbers(value):
        with suppress(ValueError):  # Rows of different lengths stay apart.
            value = np.array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if isinstance(value, Tensor):
        return {"": value}
    return {
        f"{key}.{name}" if name else key: tensor
        for key, member in (_members(value) if depth < _DEEPEST else ())
        for name, tensor in tensors_in(member, depth + 1).items()
    }


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, int | float)


def with_tensors(value: Any, tensors: Outputs) -> Any:
    """Copy the container, and put each of the `tensors` in the place that has its name."""
    if (z := tensors.get("")) is not None:
        if not isinstance(value, Tensor):
            array = with_tensors(tensors_in(value)[""], tensors).detach().cpu().numpy()
            return array if isinstance(value, np.ndarray) else array.tolist()
        if value.is_quantized:
            return torch.quantize_per_tensor(z, value.q_scale(), value.q_zero_point(), value.dtype)
        exact = value.is_floating_point() or value.is_complex()
        return (z if exact else z.round()).to(value.dtype, copy=True)
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    for position, (key, member) in enumerate(_members(value)):
        if not (inner := within(tensors, key)):
            continue
        new = with_tensors(member, {name[len(key) + 1 :]: z for name, z in inner.items()})
        if isinstance(value, tuple | list | Mapping):
            changed[list(value)[position] if isinstance(value, Mapping) else position] = new
        else:
            object.__setattr__(changed, key, new)
    return getattr(value, "_make", type(value))(changed) if isinstance(value, tuple) else changed


def within(tensors: Outputs, key: str) -> Outputs:
    """Select the tensor of that name, or those under it. The empty key selects all."""
    return {n: x for n, x in tensors.items() if not key or f"{n}.".startswith(f"{key}.")}


def as_floats(tensor: Tensor) -> Tensor:
    """Attacks take floats, also where a layer gives codes or quantised values."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor if tensor.is_complex() else tensor.to_dense().float()


def image_axes(whole: Outputs, with_one_fewer: Outputs) -> dict[str, int]:
    """Find each tensor's axis of images, if it has one, by comparing two sizes of batch."""
    axes = {}
    for name, x in whole.items():
        if (fewer := with_one_fewer.get(name)) is not None and fewer.ndim == x.ndim:
            growth = [a - b for a, b in zip(x.shape, fewer.shape, strict=True)]
            if [step for step in growth if step] == [1]:
                axes[name] = growth.index(1)
    return axes

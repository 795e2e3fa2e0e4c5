"""Finding the tensors in whatever a model or a layer returns."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Outputs = dict[str, Tensor]
"""By their dotted keys or positions. A lone tensor has the empty name."""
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
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if isinstance(value, Tensor):
        return {"": value}
    return {
        f"{key}.{name}" if name else key: tensor
        for key, member in (_members(value) if depth < _DEEPEST else ())
        for name, tensor in tensors_in(member, depth + 1).items()
    }


def first_tensor(value: Any) -> Tensor:
    if not (found := tensors_in(value)):
        raise TypeError(f"expected a tensor as output, not {type(value).__name__}")
    return next(iter(found.values()))


def with_first_tensor(value: Any, z: Tensor) -> Any:
    """The same container, with `z` in the place and the type of its first tensor."""
    if isinstance(value, Tensor):
        if value.is_quantized:
            return torch.quantize_per_tensor(z, value.q_scale(), value.q_zero_point(), value.dtype)
        exact = value.is_floating_point() or value.is_complex()
        return (z if exact else z.round()).to(value.dtype, copy=True)
    position, (key, member) = next(
        (position, pair) for position, pair in enumerate(_members(value)) if tensors_in(pair[1])
    )
    changed = with_first_tensor(member, z)
    if isinstance(value, tuple | list):
        items = [*value[:position], changed, *value[position + 1 :]]
        return getattr(value, "_make", type(value))(items)
    value = copy.copy(value)
    if isinstance(value, Mapping):
        value[list(value)[position]] = changed  # type: ignore[index]
    else:
        object.__setattr__(value, key, changed)
    return value


def as_floats(tensor: Tensor) -> Tensor:
    """Attacks take floats, also where a layer gives codes or quantised values."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor if tensor.is_complex() else tensor.to_dense().float()


def image_axis(shape: torch.Size, with_one_fewer: torch.Size) -> int | None:
    """The axis that counts the images, from the shapes for two sizes of batch."""
    if len(shape) != len(with_one_fewer):
        return None
    changed = [axis for axis, size in enumerate(shape) if size != with_one_fewer[axis]]
    if len(changed) == 1 and shape[changed[0]] == with_one_fewer[changed[0]] + 1:
        return changed[0]
    return None

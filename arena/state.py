"""Copying the state out of live objects as plain data, and putting it back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from arena.errors import StageError

_PLAIN = (Tensor, np.ndarray, bool, int, float, str, type(None))


def snapshot(tree: Any) -> Any:
    """Copy nested plain data, with its tensors detached and on the CPU."""
    if isinstance(tree, Tensor):
        return tree.detach().to("cpu", copy=True)
    if isinstance(tree, dict):
        return {key: snapshot(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [snapshot(item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree.copy() if isinstance(tree, np.ndarray) else tree


def capture(live: Any) -> tuple[str, Any]:
    """Record modules, optimizers, generators, tensors, numbers and containers of them."""
    if hasattr(live, "state_dict"):
        return "stateful", snapshot(live.state_dict())
    if isinstance(live, torch.Generator):
        return "generator", live.get_state()
    if isinstance(live, _PLAIN):
        return "plain", snapshot(live)
    if isinstance(live, dict):
        return "dict", {key: capture(value) for key, value in live.items()}
    if isinstance(live, list | tuple):
        return "list" if isinstance(live, list) else "tuple", [capture(item) for item in live]
    return "opaque", None


def restore(live: Any, saved: tuple[str, Any], device: torch.device, name: str = "state") -> Any:
    """Bring `live` to the captured state, in place where others may refer to it."""
    kind, value = saved
    if kind in ("stateful", "generator"):
        if live is None:
            raise StageError(f"{name} cannot be restored: create it in setup(), not later")
        (live.load_state_dict if kind == "stateful" else live.set_state)(value)
        if isinstance(live, torch.optim.Optimizer):
            _lay_out_like_weights(live)
    elif kind == "dict":
        live = live if isinstance(live, dict) else {}
        for key, item in value.items():
            live[key] = restore(live.get(key), item, device, f"{name}.{key}")
    elif kind in ("list", "tuple"):
        old = dict(enumerate(live or ()))
        items = [restore(old.get(i), item, device, f"{name}[{i}]") for i, item in enumerate(value)]
        if isinstance(live, list):
            live[:] = items
        else:
            live = items if kind == "list" else tuple(items)
    elif isinstance(value, Tensor):
        if isinstance(live, Tensor) and live.is_leaf and live.shape == value.shape:
            live.detach().copy_(value)
        else:
            live = value.to(device, copy=True)
    elif kind == "plain":
        live = value
    return live


def _lay_out_like_weights(optimizer: torch.optim.Optimizer) -> None:
    """Fused optimizers pair values by their place in memory, and stored tensors are contiguous."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape:
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)

"""Training in bfloat16, while the code that defenses bring keeps to float32."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Precision = Literal["auto", "float32", "bfloat16"]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # oneDNN's own answer also counts emulation on AVX-512, but it alone knows if it is held back.
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def resolve_precision(precision: Precision, device: torch.device) -> str:
    if precision != "auto":
        return precision
    return "bfloat16" if has_bfloat16(device) else "float32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "float32":  # Even a disabled autocast refuses some devices.
        return nullcontext()
    # The cache would keep stale weights in a block that spans several steps.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def shield_defenses(model: nn.Module, added: Iterable[nn.Module], device: torch.device) -> None:
    """Give float32 to every hook on a layer, and run in it the layers that a defense wrote."""
    for layer in added:
        if not type(layer).__module__.startswith("torch."):
            layer.forward = functools.partial(_in_float32, layer.forward, device)
    for layer in model.modules():
        if layer._forward_hooks or layer._forward_pre_hooks:
            layer.register_forward_pre_hook(_widen_hook, prepend=True)
        if layer._forward_hooks:
            layer.register_forward_hook(_widen_hook, prepend=True)


def _in_float32(
    forward: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device.type, enabled=False):
        return forward(*_widened(args), **_widened(kwargs))


def _widen_hook(_: nn.Module, *seen: Any) -> Any:
    """A hook's last argument is what it may replace: a layer's inputs before, its output after."""
    return _widened(seen[-1])


def _widened(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, tree)

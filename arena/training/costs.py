"""What one image costs the client: the bytes that it sends, and its arithmetic."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from arena.api.defense import Defense, overrides
from arena.api.model import SplitModel
from arena.errors import StageError, location
from arena.training.deployment import Sender

_ROUNDING = 1e-5


class _NoTracker(ModuleTracker):
    """Torch's tracker hooks every module's inputs, which breaks a defense's own `autograd.grad`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """The counter knows only some devices' fused kernels, but it sees every matrix product."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


@torch.no_grad()
def client_macs(send: Sender, images: Tensor) -> int:
    """Multiply-accumulates of convolutions and matrix products, the defense's included."""
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = _NoTracker()
    with _unfused_attention(), counter:
        send.message(images)
    return round(int(counter.get_total_flops()) / 2 / len(images))


def server_macs(model: SplitModel, activations: Tensor) -> int:
    layers = nn.Sequential(model.server, model.neck, model.classifier)
    return client_macs(Sender(layers, []), activations)


@torch.no_grad()
def bytes_sent(send: Sender, images: Tensor) -> int:
    message = send.message(images)
    bits: float = 8 * message.element_size()
    if send.coder and (declared := send.coder.bits_per_value) is not None:
        _require_few_codes(send.coder, declared, message)
        bits = min(bits, declared)
    return math.ceil(round(message[0].numel() * bits / 8, 6))


def _require_few_codes(coder: Defense, bits: float, message: Tensor) -> None:
    """A scale for each channel is usual, so only the codes within one must be few."""
    width, hook = coder.values_per_code, "release" if overrides(coder, "release") else "build"
    blame = f"{location(getattr(coder, hook))}: bits_per_value is {bits:g}"
    channels = message.shape[1] if message.ndim > 1 else 1
    if not bits > 0 or width < 1 or channels % width:
        raise StageError(
            f"{blame} and values_per_code is {width}. Both must be above 0, and values_per_code "
            f"must divide the {channels} channels sent"
        )
    if message.ndim > 2:
        rows = message.reshape(-1, width, message[0, 0].numel())
    else:
        rows = message.reshape(len(message), -1, width).mT
    codes = max(row.unique(dim=1).shape[1] for row in _levels(rows.cpu()))
    if math.log2(codes) > bits * width + 1e-9:
        found = f"one channel of one image has {codes:,} different values. If one code stands for "
        found += "several channels, set values_per_code"
        if width > 1:
            found = f"{width} channels of one image hold {codes:,} different vectors"
        raise StageError(f"{blame}, but {found}")


def _levels(rows: Tensor) -> Tensor:
    """Number the different values in each row, since z + (q - z) is q only up to rounding."""
    if not rows.is_floating_point():
        return rows
    values, order = rows.float().sort()
    steps = values.diff(prepend=values[..., :1]) > _ROUNDING * values.abs().amax((1, 2), True)
    return torch.empty_like(order).scatter_(-1, order, steps.cumsum(-1))

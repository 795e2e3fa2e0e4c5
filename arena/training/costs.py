"""What one image costs the client: the bytes that it sends, and its arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from arena.api.model import SplitModel
from arena.errors import StageError, location
from arena.training.deployment import Sender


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
    bits = 8 * message.element_size()
    if send.parts and (declared := send.parts[-1].bits_per_value) is not None:
        # A scale for each channel is usual, so only values within one must be few.
        rows = message.flatten(0, 1) if message.ndim > 2 else message.reshape(len(images), -1)
        levels = max(len(row.unique()) for row in rows)
        if levels > 2**declared:
            raise StageError(
                f"{location(send.parts[-1].release)}: bits_per_value is {declared}, but one "
                f"channel of one image has {levels:,} different values"
            )
        bits = min(bits, declared)
    return -(-message[0].numel() * bits // 8)

"""What one image costs the client: the bytes that it sends, and its arithmetic."""

from typing import Self

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from arena.errors import StageError, location
from arena.training.deployment import Sender


class _NoTracker(ModuleTracker):
    """The usual one hooks every module's inputs, which breaks a defense's own `autograd.grad`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


@torch.no_grad()
def client_macs(send: Sender, images: Tensor) -> int:
    """Multiply-accumulates of convolutions and matrix products, the defense's included."""
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = _NoTracker()
    with counter:
        send.message(images)
    return round(int(counter.get_total_flops()) / 2 / len(images))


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

"""Recording what crosses the cut, and checking whether a copy of a defense sends the same."""

from collections.abc import Callable
from typing import TypedDict

import torch
from torch import Tensor

from arena.seeding import stream
from arena.training.deployment import in_batches

Send = Callable[[Tensor], Tensor]
_PROBE = 8


class Intercepted(TypedDict):
    activations: Tensor
    probe: Tensor
    """The first images encoded under a fixed seed, which any copy of the defense can repeat."""


@torch.no_grad()
def intercept(send: Send, images: Tensor) -> Intercepted:
    return Intercepted(activations=in_batches(send, images), probe=_probe(send, images))


@torch.no_grad()
def _probe(send: Send, images: Tensor) -> Tensor:
    send(images[:_PROBE])  # State that is made on first use must come from the copy's own stream.
    with stream("probe"):
        return send(images[:_PROBE])


def could_have_sent(send: Send, intercepted: Intercepted, images: Tensor) -> bool:
    theirs = intercepted["probe"].to(images.device)
    return bool((theirs - _probe(send, images)).norm() <= 0.01 * (theirs - theirs.mean(0)).norm())

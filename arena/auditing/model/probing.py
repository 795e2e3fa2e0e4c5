"""Trying a model on a few images, to learn how it behaves."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from arena.seeding import stream

Function = Callable[[Tensor], Tensor]
T = TypeVar("T")


class Stop(BaseException):
    """A hook raises this to end a forward pass. A model's `except Exception` cannot swallow it."""


def probed(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function without gradients, and with the same random draws every time."""
    with torch.no_grad(), stream("audit probe"):
        return function(*arguments)


def disturbed(images: Tensor, axis: int, band: int, bands: int) -> Tensor:
    """Return a copy of the images in which every pixel of one band differs by a half."""
    changed = images.clone()
    part = changed.tensor_split(bands, axis)[band]
    part.copy_((part + 0.5) % 1)
    return changed

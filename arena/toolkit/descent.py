"""Optimising images, or their latents, until their activations match those that were sent."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from arena.api.context import Context
from arena.scoring.pixels import mse

RowLoss = Callable[[Tensor, slice], Tensor]
"""Takes some rows of a batch and their slice, and returns one loss per row."""
Projection = Callable[[Tensor], Tensor]


def total_variation(images: Tensor) -> Tensor:
    down, across = (images.diff(dim=axis).square().flatten(1).mean(1) for axis in (2, 3))
    return down + across


def mismatch(encode: Callable[[Tensor], Tensor], sent: Tensor) -> RowLoss:
    """The squared error between encoded images and `sent`, relative to its variance."""
    variance = sent.var(0, correction=0).mean()
    variance = torch.where(variance > 0, variance, 1.0)
    return lambda images, rows: mse(encode(images), sent[rows]) / variance


def log_rarely(ctx: Context, window: list[Tensor], steps: int, curve: str = "objective") -> bool:
    """Log means over a fiftieth of the search: single draws are too noisy to judge convergence."""
    if len(window) < math.ceil(steps / 50):
        return False
    ctx.log(curve, torch.stack(window).mean())
    window.clear()
    return True


def descend(
    start: Tensor,
    loss: RowLoss,
    bounds: tuple[float, float] | Projection | None,
    steps: int,
    lr: float,
    chunk: int,
    ctx: Context,
    curve: str = "objective",
) -> Tensor:
    """Move each row of `start` down its own loss, by Adam at a falling rate.

    `bounds` gives the lowest and highest value, or a function that puts the rows back in bounds.
    """
    found = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([found], lr)
    window: list[Tensor] = []
    for step in ctx.repeat(steps, found=found, optimizer=optimizer, window=window):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        total = start.new_zeros(())
        for first in range(0, len(found), chunk):
            rows = slice(first, first + chunk)
            part = loss(found[rows], rows).sum()
            part.backward(inputs=[found])
            total += part.detach()
        optimizer.step()
        if callable(bounds):
            found.detach().copy_(bounds(found.detach()))
        elif bounds:
            found.detach().clamp_(*bounds)
        window.append(total / len(found))
        log_rarely(ctx, window, steps, curve)
    return found.detach()

"""Bringing guesses of unknown lighting back into [0, 1]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from arena.scoring.alignment import align, exposed_half
from arena.scoring.pixels import mse

_JUDGES = 64


def _levelled(images: Tensor, black: float, white: float) -> Tensor:
    """Clip these shares of each image to its black and its white, and lose nothing else."""
    ordered = images.flatten(1).sort(1).values[..., None, None, None]
    last = ordered.shape[1] - 1
    low, high = ordered[:, round(black * last)], ordered[:, last - round(white * last)]
    low, high = low if black else low.clamp(max=0), high if white else high.clamp(min=1)
    return ((images - low) / (high - low).clamp_min(1e-6)).clamp(0, 1)


@torch.no_grad()
def best_levels(guesses: Tensor, images: Tensor) -> Callable[[Tensor], Tensor]:
    """Where much of each image is pure black or white, clipping as much clears a guess's noise."""
    guesses, images = guesses[:_JUDGES], images[:_JUDGES]
    shares = torch.stack([images == 0, images == 1]).flatten(2).float().mean(2).sort(1).values
    pairs = [(0.0, 0.0), *(shares[:, int(rank * len(images))].tolist() for rank in (0.1, 0.3, 0.5))]

    def error(level: Callable[[Tensor], Tensor]) -> float:
        return exposed_half(mse(align(level(guesses), images), images), images)

    return min((partial(_levelled, black=black, white=white) for black, white in pairs), key=error)

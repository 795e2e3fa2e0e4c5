"""Checking what an attack returned, and whether its own curve was still falling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from arena.api.attack import Attack
from arena.api.images import Shape
from arena.errors import StageError, location


def checked_images(images: object, shape: Shape, attack: Attack) -> Tensor:
    """The attack's answer as float images in [0, 1]. A bad answer fails the match."""
    blame = f"{location(attack.run)}: run() returned"
    if not isinstance(images, Tensor) or not images.is_floating_point():
        found = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise StageError(f"{blame} {found}; return a float tensor of images in [0, 1]")
    if tuple(images.shape) != shape:
        raise StageError(f"{blame} shape {tuple(images.shape)}; expected {shape}")
    if not torch.isfinite(images).all():
        raise StageError(f"{blame} NaN or infinity")
    # Overshoot is clipped, which only helps the attack. Another scale altogether is a mistake.
    if (images - images.clamp(0, 1)).abs().mean() > 0.25:
        span = f"{images.min():.3g} to {images.max():.3g}"
        raise StageError(f"{blame} values from {span}; images lie in [0, 1]")
    return images.detach().float().clamp(0, 1)


def still_improving(objective: Sequence[float]) -> bool:
    """Whether the last fifth of a curve gained over 5% of its level and 1% of its whole fall."""
    if len(objective) < 2:
        return False
    best, before = min(objective), min(objective[: -math.ceil(len(objective) / 5)])
    return before - best > max(0.05 * abs(best), 0.01 * (objective[0] - best))

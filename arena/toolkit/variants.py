"""Estimating, from a rough guess, how a defense changed an image before encoding it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.scoring.changes import MAX_GAIN, places
from arena.scoring.pixels import mse
from arena.scoring.warps import find_warps

_FILLS = ("border", "zeros", "reflection", "wrap")
_CLEAR_GAIN = 0.7  # Resampling blurs, so even a needless warp lowers the error by a tenth.
_THUMBNAIL = 8


@dataclass(frozen=True)
class Variants:
    """Mirrors, quarter turns, shifts by whole pixels and the negative. The fields add more."""

    warped: bool = False
    """Any small affine warp."""
    fill: str = _FILLS[0]
    """What enters the frame when the image moves."""
    relit: bool = False
    """A gain and an offset for each colour."""
    contrast: float = 1.0
    brightness: float = 0.0
    """A linear guess is paler than the truth; these two undo that."""

    def nearest(self, images: Tensor, guesses: Tensor) -> Tensor:
        """Each image after the change that brings it nearest to its guess."""
        guesses = guesses.contiguous()
        return self._changed(images, guesses, find_warps(images, guesses))

    @classmethod
    def explaining(cls, images: Tensor, guesses: Tensor) -> tuple[Self, Tensor]:
        """The fewest kinds of change that explain the guesses, and the images so changed."""
        guesses = guesses.contiguous()
        warps = torch.cat(list(map(find_warps, images.split(32), guesses.split(32))))
        moved = cls()._changed(images, guesses, warps)
        paleness = _gains(moved, guesses).median().clamp_min(1e-6)
        brightness = moved.mean() - guesses.mean() / paleness
        family = cls(contrast=1 / paleness.item(), brightness=brightness.item())

        def error(candidate: Self) -> float:
            changed = candidate._changed(images, guesses, warps)
            return mse(changed, candidate._restored(guesses)).mean().item()

        family = min((replace(family, fill=fill) for fill in _FILLS), key=error)
        if error(relit := replace(family, relit=True)) < _CLEAR_GAIN * error(family):
            family = relit
        if error(warped := replace(family, warped=True)) < _CLEAR_GAIN * error(family):
            family = warped
        return family, family._changed(images, guesses, warps)

    def _restored(self, guesses: Tensor) -> Tensor:
        return self.contrast * guesses + self.brightness

    def _changed(self, images: Tensor, guesses: Tensor, warps: Tensor) -> Tensor:
        height, width = images.shape[2:]
        at = places(warps if self.warped else _rigid(warps, height, width), height, width)
        at, fill = ((at + 1) % 2 - 1, "border") if self.fill == "wrap" else (at, self.fill)
        mode = "bicubic" if self.warped else "nearest"
        moved = F.grid_sample(images, at, mode, fill, align_corners=False).clamp(0, 1)
        guesses = self._restored(guesses)
        negative = _gains(moved, guesses).mean(1, keepdim=True) < 0
        moved = torch.where(negative, 1 - moved, moved)
        return lit_like(moved, guesses) if self.relit else moved


def lit_like(images: Tensor, guesses: Tensor) -> Tensor:
    """Each image with the contrast and brightness of its guess, in each colour."""
    gains = _gains(images, guesses).clamp(1 / MAX_GAIN, MAX_GAIN)
    return gains * _centred(images) + guesses.mean((2, 3), keepdim=True)


def _centred(images: Tensor) -> Tensor:
    return images - images.mean((2, 3), keepdim=True)


def _gains(images: Tensor, guesses: Tensor) -> Tensor:
    """The gain per colour. It is fitted on thumbnails, since missing detail would lower it."""
    x, y = (_centred(F.adaptive_avg_pool2d(each, _THUMBNAIL)) for each in (images, guesses))
    return (x * y).sum((2, 3), keepdim=True) / (x.square().sum((2, 3), keepdim=True) + 1e-8)


def _rigid(warps: Tensor, height: int, width: int) -> Tensor:
    """The nearest warps that move whole pixels, and so blur nothing."""
    linear, shift = warps.split([2, 1], 2)
    diagonal = torch.eye(2, device=warps.device)
    upright = (linear.abs() * (2 * diagonal - 1)).sum((1, 2), keepdim=True) > 0
    linear = linear.sign() * torch.where(upright, diagonal, 1 - diagonal)
    x, y = shift.unbind(1)
    steps = [(along * side / 2).round() * 2 / side for along, side in ((x, width), (y, height))]
    return torch.cat([linear, torch.stack(steps, 1)], 2)

"""PSNR, as the papers report it."""

from dataclasses import dataclass

from torch import Tensor

from arena import Score, register
from arena.scoring.pixels import exactly, psnr


@register("psnr", version=1)
@dataclass
class Psnr(Score):
    """The peak signal-to-noise ratio, in decibels."""

    private = "lower"
    heading = "PSNR"
    digits = 1

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return exactly(psnr, reconstructions, originals)

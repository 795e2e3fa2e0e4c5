"""SSIM, as the papers report it."""

from dataclasses import dataclass

from torch import Tensor

from arena import Score, register
from arena.scoring.pixels import exactly, ssim


@register("ssim", version=1)
@dataclass
class Ssim(Score):
    """Structural similarity, which is 1 for a perfect copy."""

    private = "lower"
    heading = "SSIM"
    digits = 3

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return exactly(ssim, reconstructions, originals)

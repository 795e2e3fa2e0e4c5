"""The error that is left once every change that a person sees through has been undone."""

from dataclasses import dataclass

from torch import Tensor

from arena import Score, register
from arena.scoring.alignment import align, exposed_half
from arena.scoring.pixels import exactly, mse


@register("aligned_mse", version=2)
@dataclass
class AlignedMse(Score):
    """The error of the more exposed half of the images, with mirrors, warps and colours undone."""

    heading = "Aligned MSE"
    digits = 5

    def adjust(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return align(reconstructions, originals)

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return exactly(mse, reconstructions, originals)

    def summarise(self, values: Tensor, originals: Tensor) -> float:
        return exposed_half(values, originals)

"""MSE, as the papers report it."""

from dataclasses import dataclass

from torch import Tensor

from arena import Score, register
from arena.scoring.pixels import exactly, mse


@register("mse", version=1)
@dataclass
class Mse(Score):
    """The mean squared error of the pixels."""

    private = "higher"
    heading = "MSE"
    digits = 4

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return exactly(mse, reconstructions, originals)

"""ResSFL's bottleneck Cx-Sy (Li et al., 2022).

Departure: the layers are linear and 3×3 for every architecture, as the paper says; the
authors' MobileNet adds ReLUs and a 1×1 layer.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from arena import Defense, DefenseContext, SplitModel, register, require


class _Crop(nn.Module):
    """Crops to the original size, since halving and doubling an odd side makes it longer."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, z: Tensor) -> Tensor:
        return z[..., : self.height, : self.width]


@register("bottleneck", version=1)
@dataclass
class Bottleneck(Defense):
    """Squeeze the cut to a few channels, and by a stride.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Against: reconstruction from activations
    Cost: one training
    """

    channels: int = 8
    """How many values are sent for each position."""
    stride: int = 1
    """The factor by which the height and the width shrink."""
    tunable = {"channels": (64, 1)}

    def __post_init__(self) -> None:
        require(1 <= self.channels <= 4096, "channels must be from 1 to 4096")
        require(self.stride in (1, 2, 4, 8), "stride must be 1, 2, 4 or 8")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        require(len(model.cut_shape) == 3, "a bottleneck needs a convolutional map at the cut")
        wide, height, width = model.cut_shape
        halvings = self.stride.bit_length() - 1
        widen = nn.Sequential(_Crop(height, width))
        for channels in (wide, *[self.channels] * (halvings - 1)):
            squeeze = nn.Conv2d(channels, self.channels, 3, 2 if halvings else 1, padding=1)
            nn.init.xavier_uniform_(squeeze.weight)
            nn.init.zeros_(squeeze.get_parameter("bias"))
            model.client.append(squeeze)
            if halvings:
                widen.insert(0, nn.ConvTranspose2d(self.channels, channels, 3, 2, 1, 1))
            else:
                widen.insert(0, nn.Conv2d(self.channels, channels, 3, padding=1))
        model.server.insert(0, widen)

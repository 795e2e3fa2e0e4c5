"""The inverters L0 to L3 of ResSFL (Li et al., 2022), for activations of any shape."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.model import Normalize

Level = Literal["l0", "l1", "l2", "l3"]
_WIDTH_AND_DEPTH = {"l0": (16, 0), "l1": (16, 0), "l2": (32, 2), "l3": (64, 4)}
_UNFOLDED_SIDE = 4


def as_map(z: Tensor) -> Tensor:
    """Activations as N×C×H×W. Tokens (N×T×D) form a square grid; vectors a 1×1 map."""
    if z.ndim == 4:
        return z
    if z.ndim == 3:
        side = math.isqrt(z.shape[1])
        extra = z.shape[1] - side**2
        grid: Tensor = z[:, extra:].transpose(1, 2).unflatten(2, (side, side))
        if extra == 0:
            return grid
        # Leading class tokens describe the whole image, so every position gets their mean.
        return torch.cat([grid, z[:, :extra].mean(1)[..., None, None].expand_as(grid)], 1)
    return z.reshape(len(z), -1, 1, 1)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, 3, padding=1)),
            *(nn.BatchNorm2d(outputs), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1)),
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.body(x) + self.shortcut(x)
        return out


def _plain(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs))


class Inverter(nn.Module):
    """Maps activations of one shape to images in [0, 1] of another."""

    offset: Tensor

    def __init__(self, level: Level, cut_shape: Sequence[int], image_shape: Sequence[int]) -> None:
        super().__init__()
        width, depth = _WIDTH_AND_DEPTH[level]
        block = _plain if level == "l0" else _Residual
        _, channels, height, breadth = as_map(torch.empty(1, *cut_shape, device="meta")).shape
        self.size = tuple(image_shape[1:])
        self.standardise = Normalize(channels)
        self.register_buffer("offset", torch.zeros(image_shape[0], 1, 1))
        self.body = nn.Sequential()
        if height == breadth == 1:  # A vector has no layout, so one is learnt.
            self.body.append(nn.ConvTranspose2d(channels, width, _UNFOLDED_SIDE))
            channels, height = width, _UNFOLDED_SIDE
        for inputs in (channels, *[width] * depth):
            self.body.extend([block(inputs, width), nn.ReLU()])
        doublings = max(0, round(math.log2(self.size[0] / height)))
        for _ in range(doublings):
            upsample = nn.ConvTranspose2d(width, width, 3, 2, padding=1, output_padding=1)
            self.body.extend([upsample, nn.BatchNorm2d(width), nn.ReLU()])
        for _ in range(2 - doublings):
            self.body.extend([block(width, width), nn.ReLU()])
        self.last = block(width, image_shape[0])

    def prepare(self, activations: Tensor, images: Tensor) -> None:
        """Standardise each input channel, and start from the mean pixel."""
        self.standardise.fit(as_map(activations))
        self.offset.copy_(images.mean((0, 2, 3)).view_as(self.offset).logit(eps=0.02))

    def forward(self, z: Tensor) -> Tensor:
        standard = self.standardise(as_map(z)).contiguous(memory_format=torch.channels_last)
        features = self.body(standard)
        if features.shape[2:] != self.size:
            features = F.interpolate(features, self.size, mode="bilinear")
        return torch.sigmoid(self.last(features) + self.offset)

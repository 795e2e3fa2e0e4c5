"""Bringing activations and images onto a common grid."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.toolkit.inverters import as_map

_LONGEST_GRID = 64


class Cells:
    """An image as a coarse map, each of whose positions holds a block of pixels."""

    def __init__(self, image_shape: Sequence[int], grid: Sequence[int]) -> None:
        self.colours, self.size, self.grid = image_shape[0], tuple(image_shape[1:]), tuple(grid)
        strides = [_stride(*pair) for pair in zip(self.size, grid, strict=True)]
        self.stretched = None in strides
        self.block = tuple(
            stride or math.ceil(side / count)
            for stride, side, count in zip(strides, self.size, grid, strict=True)
        )
        self.canvas = (self.block[0] * grid[0], self.block[1] * grid[1])
        self.channels = self.colours * math.prod(self.block)

    def split(self, images: Tensor) -> Tensor:
        if self.stretched:
            images = F.interpolate(images, self.canvas, mode="bicubic")
        elif self.canvas != self.size:
            margins = (0, self.canvas[1] - self.size[1], 0, self.canvas[0] - self.size[0])
            images = F.pad(images, margins, mode="replicate")
        blocks: Tensor = images.unflatten(3, (-1, self.block[1])).unflatten(2, (-1, self.block[0]))
        return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)

    def join(self, cells: Tensor) -> Tensor:
        blocks = cells.permute(0, 2, 3, 1).unflatten(3, (*self.block, self.colours))
        rows: Tensor = blocks.transpose(2, 3).reshape(-1, *self.canvas, self.colours)
        images = rows.permute(0, 3, 1, 2)
        if self.stretched:
            return F.interpolate(images, self.size, mode="bicubic")
        return images[..., : self.size[0], : self.size[1]]


def _stride(side: int, count: int) -> int | None:
    """The step between `count` positions, if they divide the side or came by halving it."""
    if side % count == 0:
        return side // count
    halvings = (2**power for power in range(side.bit_length() + 1))
    return next((stride for stride in halvings if math.ceil(side / stride) == count), None)


class Standardiser:
    """Turns activations into a map with standardised channels, of one position if `flat`."""

    def __init__(self, samples: Tensor, flat: bool = False) -> None:
        self.flat = flat
        maps = self.arrange(samples)
        _, self.channels, *grid = maps.shape
        self.grid = tuple(grid)
        variance, self.mean = torch.var_mean(maps, (0, 2, 3), correction=0, keepdim=True)
        # Single values are often nearly constant, and a floor keeps them from being amplified.
        floor = (0.1 if self.grid == (1, 1) else 0.001) * variance.mean()
        self.spread = torch.where(floor > 0, (variance + floor).sqrt(), 1.0)

    def arrange(self, z: Tensor) -> Tensor:
        maps = as_map(z.flatten(1) if self.flat else z)
        height, width = maps.shape[2:]
        if (fold := math.ceil(max(height, width) / _LONGEST_GRID)) > 1:
            maps = F.pixel_unshuffle(F.pad(maps, (0, -width % fold, 0, -height % fold)), fold)
        return maps.contiguous(memory_format=torch.channels_last)

    def __call__(self, z: Tensor) -> Tensor:
        return (self.arrange(z) - self.mean) / self.spread

"""A description of an image by its edges and colours, which no training has shaped."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE, DIRECTIONS = 32, 12
# Edges that are much fainter than this cannot be seen, so they are not brought to full contrast.
VISIBLE = 0.02
COLOUR_WEIGHT = 3.0


def blurred(images: Tensor, deviation: float) -> Tensor:
    reach, channels = round(2.5 * deviation), images.shape[1]
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    line = (-(offsets / deviation).square() / 2).softmax(0)
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    return F.conv2d(padded, line.outer(line).expand(channels, 1, -1, -1), groups=channels)


def _in_cells(maps: Tensor) -> Tensor:
    """Means over 8×8 overlapping cells."""
    return F.avg_pool2d(F.avg_pool2d(maps, 2), 4, 2, 1, count_include_pad=False)


def edges(images: Tensor) -> Tensor:
    """Histograms of oriented gradients (after Dalal and Triggs, 2005), and coarse colours."""
    images = F.interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)
    grey = images.mean(1, keepdim=True)
    padded = F.pad(blurred(grey, 0.6), (1, 1, 1, 1), mode="replicate")
    across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    down = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    strength, step = torch.hypot(across, down), 2 * math.pi / DIRECTIONS
    angles = step * torch.arange(DIRECTIONS, device=images.device).view(-1, 1, 1)
    along = across * angles.cos() + down * angles.sin()
    # Each gradient is shared between the two directions on either side of it.
    votes = (along - math.cos(step) * strength).relu() / (1 - math.cos(step))
    histograms = (_in_cells(votes) / (_in_cells(strength) + VISIBLE)).sqrt()
    colours = COLOUR_WEIGHT * F.avg_pool2d(images - grey, SIDE // 4)
    return torch.cat([histograms.flatten(1), colours.flatten(1)], 1)

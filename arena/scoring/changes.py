"""The changes that an alignment applies to a batch of images.

A warp is a 2×3 matrix from a place in the original to the place in the guess that shows it.
Places run from -1 to 1 along each side.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_GAIN = 2.5
TINY = 1e-8


def places(warps: Tensor, height: int, width: int) -> Tensor:
    """Where each pixel is read from, as N×H×W×2."""
    return (warps @ pixel_centres(height, width, warps)).mT.view(-1, height, width, 2)


def sample(images: Tensor, at: Tensor, mode: str) -> Tensor:
    return F.grid_sample(images, at, mode, padding_mode="border", align_corners=False)


def inside(at: Tensor) -> Tensor:
    """An N×1×H×W mask that is 1 inside the image, and fades to 0 within a pixel outside it."""
    height, width = at.shape[1:3]
    x, y = (1 - at.abs()).unbind(3)
    return (torch.minimum(x * width, y * height)[:, None] / 2 + 0.5).clamp(0, 1)


def without_rim(weights: Tensor) -> Tensor:
    """Drops the original's outermost pixels, which a warp blends with whatever it pads with."""
    return F.pad(weights[..., 1:-1, 1:-1], (1, 1, 1, 1))


def recolour(images: Tensor, originals: Tensor, weights: Tensor | None = None) -> Tensor:
    """The least-squares colour map that amplifies no principal colour axis beyond `MAX_GAIN`."""
    x, y = images.flatten(2), originals.flatten(2)
    weights = torch.ones_like(x[:, :1]) if weights is None else weights.flatten(2)
    weights = weights / weights.sum(2, keepdim=True).clamp(min=TINY)
    x = x - (x * weights).sum(2, keepdim=True)
    mean = (y * weights).sum(2, keepdim=True)
    weighted = x * weights
    # Along these axes the colours are uncorrelated, so each is fitted and bounded by itself.
    variances, axes = torch.linalg.eigh(weighted @ x.mT)
    covariances = (y - mean) @ weighted.mT @ axes
    least = covariances.square().sum(1).sqrt() / MAX_GAIN + TINY
    mixing = (covariances / torch.maximum(variances, least)[:, None]) @ axes.mT
    return torch.baddbmm(mean, mixing, x).view_as(originals)


def smooth(images: Tensor) -> Tensor:
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2] + padded[..., 2:] + 2 * padded[..., 1:-1]
    return (rows[..., :-2, :] + rows[..., 2:, :] + 2 * rows[..., 1:-1, :]) / 16


def pixel_centres(height: int, width: int, like: Tensor) -> Tensor:
    """Every pixel's x, y and 1, as 3×HW."""
    rows, columns = (
        torch.linspace(1 / side - 1, 1 - 1 / side, side, device=like.device, dtype=like.dtype)
        for side in (height, width)
    )
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)

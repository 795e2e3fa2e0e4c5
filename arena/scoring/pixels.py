"""Per-image scores between batches of images in [0, 1]."""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_PSNR = 100.0
_WINDOW, _SIGMA = 11, 1.5


def mse(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().flatten(1).mean(1)


def psnr(a: Tensor, b: Tensor) -> Tensor:
    return (-10 * mse(a, b).log10()).clamp(max=MAX_PSNR)


def _blur_matrix(side: int, padded: bool, like: Tensor) -> Tensor:
    """Gaussian filtering along one axis, as a banded matrix: far faster than a convolution."""
    radius = _WINDOW // 2 if padded else min(_WINDOW // 2, (side - 1) // 2)
    positions = torch.arange(side, device=like.device, dtype=like.dtype)
    taps = torch.arange(-radius, radius + 1, device=like.device, dtype=like.dtype)
    offsets = positions[:, None] - positions
    band = torch.exp(-(offsets**2) / (2 * _SIGMA**2)) * (offsets.abs() <= radius)
    band = band / torch.exp(-(taps**2) / (2 * _SIGMA**2)).sum()
    return band if padded else band[radius : side - radius]


def ssim(a: Tensor, b: Tensor, padded: bool = False) -> Tensor:
    """SSIM (Wang et al., 2004) with an 11×11 Gaussian window, as scikit-image computes it.

    `padded` is the zero-padded form of ResSFL's loss. It reads higher, so never report it.
    """
    rows, columns = (_blur_matrix(side, padded, a) for side in a.shape[-2:])
    moments = rows @ torch.stack([a, b, a * a + b * b, a * b]) @ columns.T
    mean_a, mean_b, squares, product = moments.unbind()
    mean_squares, mean_product = mean_a**2 + mean_b**2, mean_a * mean_b
    c1, c2 = 0.01**2, 0.03**2
    luminance = (2 * mean_product + c1) / (mean_squares + c1)
    structure = (2 * (product - mean_product) + c2) / (squares - mean_squares + c2)
    return (luminance * structure).flatten(1).mean(1)


def exactly(score: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Compute a score in double precision, a few images at a time."""
    pairs = zip(a.split(32), b.split(32), strict=True)
    return torch.cat([score(left.double(), right.double()) for left, right in pairs])

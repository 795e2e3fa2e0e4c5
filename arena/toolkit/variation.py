"""How public images vary: their principal components, and small moves that add to their variety."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# The components are fitted on this many moved images, or on as many as hold this many values.
SAMPLES, SAMPLED_VALUES = 4000, 2**27
# Mirroring moves the mean face by 0.00 to 0.03 of the images' variance, and the mean digit by 0.2.
LOPSIDED = 0.06


def is_symmetric(images: Tensor) -> bool:
    """Tell whether the mirror images are of the same kind, as with faces and not with digits."""
    variance, mean = torch.var_mean(images[:SAMPLES], 0, correction=0)
    return bool((mean - mean.flip(2)).square().mean() <= LOPSIDED * variance.mean())


def wobble(images: Tensor, amount: float, mirror: bool) -> Tensor:
    """Warp each image by about `amount` of half its side, differentiably, and maybe mirror it."""
    warps = amount * torch.randn(len(images), 2, 3, device=images.device)
    warps += torch.eye(2, 3, device=images.device)
    if mirror:
        warps[:, 0] *= torch.randn_like(warps[:, 0, :1]).sign()
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def pick(images: Tensor, count: int) -> Tensor:
    return images[torch.randint(len(images), (count,), device=images.device)]


@dataclass(frozen=True)
class Components:
    """`axes` holds images, and `deviations` says how far the data spreads along each."""

    mean: Tensor
    axes: Tensor
    deviations: Tensor

    def encode(self, images: Tensor) -> Tensor:
        """Return each image's coordinates, scaled to a deviation of 1."""
        return (images - self.mean).flatten(1) @ self.axes.flatten(1).T / self.deviations


def principal_components(images: Tensor, count: int, amount: float, mirror: bool) -> Components:
    """Fit up to `count` components. Wobbling makes a few people span the faces of many more."""
    samples = min(SAMPLES, 8 * len(images), max(64, SAMPLED_VALUES // images[0].numel()))
    moved = wobble(pick(images, samples), amount, mirror)
    mean = moved.mean(0)
    centred = moved.sub_(mean).flatten(1)
    _, lengths, axes = torch.svd_lowrank(centred, min(count, *centred.shape), niter=1)
    # An axis's sign is arbitrary, and would otherwise differ between processors.
    axes = axes * (torch.arange(len(axes), device=axes.device).cos() @ axes).sign()
    deviations = (lengths / math.sqrt(samples)).clamp_min(1e-3)
    return Components(mean, axes.T.reshape(-1, *mean.shape), deviations)

"""A network that tells one source of activations from another."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from arena.toolkit.inverters import as_map

_WIDTH, _PENALTY = 48, 10.0


class Critic(nn.Module):
    """Maps activations of any shape to `outputs` scores. The first batch sets its input scale."""

    scale: Tensor

    def __init__(self, cut_shape: Sequence[int], outputs: int = 1) -> None:
        super().__init__()
        _, channels, height, width = as_map(torch.empty(1, *cut_shape, device="meta")).shape
        self.register_buffer("scale", torch.zeros(()))
        self.layers = nn.Sequential(nn.Conv2d(channels, _WIDTH, 1), nn.LeakyReLU(0.2))
        while max(height, width) > 2:
            self.layers.extend([nn.Conv2d(_WIDTH, _WIDTH, 3, 2, 1), nn.LeakyReLU(0.2)])
            height, width = math.ceil(height / 2), math.ceil(width / 2)
        self.layers.extend([nn.Flatten(), nn.Linear(_WIDTH * height * width, outputs)])

    def _standard(self, z: Tensor) -> Tensor:
        size = z.detach().square().mean().sqrt().clamp_min(1e-12)
        self.scale = torch.where(self.scale > 0, self.scale, size)
        return as_map(z) / self.scale

    def forward(self, z: Tensor) -> Tensor:
        return self.layers(self._standard(z))  # type: ignore[no-any-return]

    def wasserstein_loss(self, reference: Tensor, moving: Tensor) -> Tensor:
        """The WGAN-GP loss (Gulrajani et al., 2017): `reference` scores low, `moving` high."""
        count = min(len(reference), len(moving))
        both = self._standard(torch.cat([reference[:count], moving[:count]]).detach())
        share = torch.rand(count, 1, 1, 1, device=moving.device)
        mixed = torch.lerp(both[:count], both[count:], share).requires_grad_()
        (slope,) = torch.autograd.grad(self.layers(mixed).sum(), mixed, create_graph=True)
        low, high = self.layers(both).chunk(2)
        steepness = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return low.mean() - high.mean() + _PENALTY * steepness  # type: ignore[no-any-return]

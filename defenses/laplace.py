"""Laplacian noise (Titcombe et al., 2021). Without clipping, it is not differential privacy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, register, require


@register("laplace", version=1)
@dataclass
class Laplace(Defense):
    """Add independent Laplace(0, scale) noise to every activation.

    Source: Titcombe et al., 2021
    Against: reconstruction from activations
    Cost: no training unless `in_training`
    """

    scale: float = 1.0
    """The mean size of the noise."""
    in_training: bool = False
    """Whether it also acts while the model trains."""
    tunable = {"scale": (0.02, 20.0)}

    def __post_init__(self) -> None:
        require(self.scale >= 0, "scale must be at least 0")

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        uniform = torch.rand_like(z) * 2 - 1
        magnitude = -(1 - uniform.abs()).clamp_min(torch.finfo(z.dtype).eps).log()
        return z + self.scale * uniform.sign() * magnitude

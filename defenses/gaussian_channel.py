"""A Gaussian channel at the cut: bounded power in, unit noise on top.

The client cannot outscale the noise, so it learns to spend what gets through on the task. With d
values at the cut, one release by a fixed client carries on average at most (d/2)·log₂(1 + 1/σ²)
bits about the image. That leaves out labels, weights and training traffic, and is usually hundreds
of bits, so it is no guarantee. It is strongest behind a `bottleneck`, where d is small.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, register, require


@register("gaussian_channel", version=1)
@dataclass
class GaussianChannel(Defense):
    """Scale each image's activations to a mean square of 1, and add Gaussian noise.

    Source: the channel of deep joint source-channel coding (Bourtsoulatze et al., 2019)
    Against: reconstruction from activations
    Cost: one training
    """

    sigma: float = 1.0
    """The noise's standard deviation, where the signal's is 1."""
    in_training: bool = True
    """Whether it also acts while the model trains."""
    tunable = {"sigma": (0.05, 10.0)}

    def __post_init__(self) -> None:
        require(self.sigma >= 0, "sigma must be at least 0")

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        power = z.square().mean(tuple(range(1, z.ndim)), keepdim=True)
        signal = z * power.clamp_min(1e-24).rsqrt()
        return (signal + self.sigma * torch.randn_like(z)) / math.hypot(1, self.sigma)

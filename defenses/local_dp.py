"""Local differential privacy at the cut, by the exact Gaussian bound (Balle and Wang, ICML 2018).

Each image's activations are clipped to a norm of `clip`, so two images differ by at most twice
that, and get the least noise that gives (ε, δ). The sum is then scaled to unit variance, which
costs no privacy. The noise per value does not shrink with the cut, so expect a useful ε only behind
a narrow `bottleneck`.

The bound holds against any server, for one release of one image by a fixed client. It covers
neither the labels, nor what the weights and their statistics learnt, nor what is sent in training.
The arena's noise is seeded, which serves to measure and must not be deployed.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, Phase, register, require


def delta_of(epsilon: float, mu: float) -> float:
    """The δ of a Gaussian mechanism whose sensitivity is `mu` standard deviations."""
    points = torch.tensor([mu / 2, -mu / 2], dtype=torch.double, device="cpu") - epsilon / mu
    first, second = torch.special.log_ndtr(points).tolist()
    return math.exp(first) - math.exp(epsilon + second)


@functools.cache
def largest_mu(epsilon: float, delta: float) -> float:
    low, high = 1e-9, 1e4
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if delta_of(epsilon, middle) <= delta else (low, middle)
    return low


@register("local_dp", version=1)
@dataclass
class LocalDp(Defense):
    """Clip each image's activations and add the Gaussian noise that makes one release private.

    Source: Balle and Wang, ICML 2018, arXiv:1805.06530
    Against: any use of one image's activations
    Cost: one training
    """

    epsilon: float = 8.0
    delta: float = 1e-5
    clip: float = 1.0
    in_training = True
    tunable = {"epsilon": (100_000.0, 1.0)}

    def __post_init__(self) -> None:
        require(0.001 <= self.epsilon <= 1e6, "epsilon must be from 0.001 to 1,000,000")
        require(1e-12 <= self.delta < 1, "delta must be at least 1e-12 and below 1")
        require(self.clip > 0, "clip must be above 0")

    def plan(self, phases: list[Phase]) -> list[Phase]:
        members = getattr(phases[-1].defense, "members", [self])
        last = [part for part in members if type(part).release is not Defense.release][-1]
        require(isinstance(last, LocalDp), "put local_dp last: a later release sees the image")
        return phases

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        sigma, flat = 2 * self.clip / largest_mu(self.epsilon, self.delta), z.flatten(1)
        clipped: Tensor = flat * (self.clip / flat.norm(dim=1, keepdim=True).clamp_min(self.clip))
        spread = math.sqrt(sigma**2 + self.clip**2 / flat.shape[1])
        return ((clipped + sigma * torch.randn_like(flat)) / spread).view(z.shape)

    def guarantee(self) -> str:
        return (
            f"one release (ε={self.epsilon:g}, δ={self.delta:g})-DP; "
            "not labels, weights or training"
        )

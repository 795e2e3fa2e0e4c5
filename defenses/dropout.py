"""Dropout at the cut (He et al., 2020). As in ResSFL, the survivors are not rescaled."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, register, require


@register("dropout", version=1)
@dataclass
class Dropout(Defense):
    """Zero each activation with probability p.

    Source: He et al., 2020
    Against: reconstruction from activations
    Cost: no training unless `in_training`
    """

    p: float = 0.4
    """The share of the activations that is zeroed."""
    in_training: bool = False
    """Whether it also acts while the model trains."""
    tunable = {"p": (0.0, 0.95)}

    def __post_init__(self) -> None:
        require(0 <= self.p < 1, "p must be at least 0 and below 1")

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        return z * (torch.rand_like(z) >= self.p)

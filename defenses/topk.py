"""Top-k pruning, a baseline of ResSFL (Li et al., 2022).

Departure: the authors' code ranks signed values, across the whole batch when it measures
accuracy. This ranks magnitudes within each image.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, register, require


@register("topk", version=1)
@dataclass
class TopK(Defense):
    """Keep the largest share of each image's activations and zero the rest.

    Source: a baseline of Li et al., CVPR 2022, arXiv:2205.04007
    Against: reconstruction from activations
    Cost: no training unless `in_training`
    """

    keep: float = 0.15
    """The share of the activations that is kept."""
    in_training: bool = False
    """Whether it also acts while the model trains."""
    tunable = {"keep": (1.0, 0.005)}

    def __post_init__(self) -> None:
        require(0 < self.keep <= 1, "keep must be above 0 and at most 1")

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        flat = z.flatten(1)
        largest = flat.abs().topk(max(1, round(self.keep * flat.shape[1])), sorted=False).indices
        return z * torch.zeros_like(flat).scatter_(1, largest, 1).view(z.shape)

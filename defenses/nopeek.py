"""NoPeek (Vepakomma et al., 2020): penalise distance correlation between images and activations.

The estimate is strongly biased on small batches, so it is a loss and never a privacy score.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, Step, register, require

GUARD = 1e-7  # Square roots of zero have infinite gradients.
MIN_BATCH = 4  # Any two samples correlate perfectly.


def _centred_distances(samples: Tensor) -> Tensor:
    rows = samples.flatten(1).float()
    rows = rows - rows.mean(0)
    # The correlation ignores scale; fixing it keeps the guards from rewarding tiny activations.
    rows = rows / rows.square().sum(1).mean().clamp_min(torch.finfo(rows.dtype).tiny ** 0.5).sqrt()
    gram = rows @ rows.T
    norms = gram.diagonal()
    distances = (norms[:, None] + norms - 2 * gram).clamp_min(GUARD).sqrt()
    return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()


def distance_correlation(x: Tensor, z: Tensor) -> Tensor:
    a, b = _centred_distances(x), _centred_distances(z)
    covariance = (a * b).mean().clamp_min(GUARD**2)
    return (covariance / ((a * a).mean() * (b * b).mean()).clamp_min(GUARD**2).sqrt()).sqrt()


@register("nopeek", version=1)
@dataclass
class NoPeek(Defense):
    """Add alpha times the distance correlation to the loss.

    Source: Vepakomma et al., 2020
    Against: reconstruction from activations
    Cost: one training, with two distance matrices per step
    """

    alpha: float = 2.0
    """The weight of the penalty."""
    tunable = {"alpha": (0.1, 100.0)}

    def __post_init__(self) -> None:
        require(self.alpha >= 0, "alpha must be at least 0")

    def loss(self, step: Step) -> Tensor | float:
        if len(step.x) < MIN_BATCH:
            return 0.0
        return self.alpha * distance_correlation(step.x, step.z)

"""Label smoothing (Struppek et al., ICLR 2024, arXiv:2310.06549).

Negative smoothing is their defense; positive smoothing is said to leak more. As in their
schedule, a negative alpha is ramped in between half and three quarters of the run, because
the loss has no lower bound.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from arena import Defense, Step, register, require


@register("label_smoothing", version=1)
@dataclass
class LabelSmoothing(Defense):
    """Train on (1 − alpha) × the label + alpha × the uniform distribution.

    Source: Struppek et al., ICLR 2024, arXiv:2310.06549
    Against: class inversion
    Cost: one training
    """

    alpha: float = -0.05
    """Below zero, it makes the model overconfident."""
    tunable = {"alpha": (-0.001, -1.0)}

    def __post_init__(self) -> None:
        require(-1 <= self.alpha < 1, "alpha must be at least -1 and below 1")

    def loss(self, step: Step) -> Tensor:
        ramp = 1.0 if self.alpha > 0 else min(1.0, max(0.0, 4 * step.progress - 2))
        uniform = -step.logits.log_softmax(1).mean()
        return ramp * self.alpha * (uniform - F.cross_entropy(step.logits, step.y))

"""MID (Wang et al., AAAI 2021, arXiv:2009.05241): a variational bottleneck before the classifier.

The noise stays on at inference. Searches meet a new draw at each step and so average over it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Defense, DefenseContext, SplitModel, Step, register, require


def divergence(mean: Tensor, std: Tensor) -> Tensor:
    """KL from N(mean, std²) to the standard normal, per sample."""
    return 0.5 * (mean.square() + std.square() - 1 - 2 * std.log()).sum(1)


class _NoisyCode(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.moments = nn.Linear(features, features // 2 * 2)
        self.cost = torch.zeros(())

    def forward(self, features: Tensor) -> Tensor:
        mean, raw = self.moments(features).chunk(2, dim=1)
        std = F.softplus(raw - 5)
        self.cost = divergence(mean, std).mean() if self.training else torch.zeros(())
        code: Tensor = mean + std * torch.randn_like(std)
        return code


@register("mid", version=1)
@dataclass
class Mid(Defense):
    """Limit the information that reaches the classifier, with weight beta.

    Source: Wang et al., AAAI 2021, arXiv:2009.05241
    Against: class inversion
    Cost: one training
    """

    beta: float = 0.01
    """The weight of the penalty."""
    tunable = {"beta": (0.0001, 1.0)}

    def __post_init__(self) -> None:
        require(self.beta >= 0, "beta must be at least 0")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        self.code = _NoisyCode(model.feature_count)
        model.neck.append(self.code)
        model.classifier = nn.Linear(model.feature_count, ctx.classes)

    def loss(self, step: Step) -> Tensor:
        return self.beta * self.code.cost

"""SplitGuard (Erdoğan et al., WPES 2022, arXiv:2108.09052): test the server with wrong labels.

An honest server answers wrong labels with very different gradients. One that ignores the task does
not. The client skips its own update on such a batch, but the server learns from it, which can cost
accuracy. The alarm sounds when most of the means of five scores are below `threshold`.

Departure: labels are shifted by any offset, where the authors' code leaves out the largest.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Defense, DefenseContext, Reply, register, require

GROUP = 5


def _joined(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
    return [one + other for one, other in zip(a, b, strict=True)]


def _gap(a: list[Tensor], b: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The angle between two sets' means, and the difference of their mean norms."""
    angle = F.cosine_similarity(a[0], b[0], 0).clamp(-1, 1).acos()
    return angle, (a[1] / a[2] - b[1] / b[2]).abs()


@register("splitguard", version=1)
@dataclass
class SplitGuard(Defense):
    """Send wrong labels now and then, and stop if the gradients do not change.

    Source: Erdoğan et al., WPES 2022, arXiv:2108.09052
    Against: forged gradients
    Cost: one training, in which a `share` of the steps is lost
    """

    share: float = 0.1
    start: int = 20
    threshold: float = 0.9

    def __post_init__(self) -> None:
        require(0 < self.share < 1, "share must be above 0 and below 1")
        require(self.start >= 0, "start must be at least 0")
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1")

    def setup(self, ctx: DefenseContext) -> None:
        self.classes, self.log, self.turns, self.faking = ctx.classes, ctx.log, 0, False
        self.sums: dict[str, list[Tensor]] = {}
        """The summed gradients, norms and count of the fake batches and each half of the rest."""
        self.scores: list[float] = []

    def labels_to_send(self, y: Tensor) -> Tensor:
        self.turns += 1
        self.faking = self.turns > self.start and float(torch.rand(())) < self.share
        return (y + int(torch.randint(1, self.classes, ()))) % self.classes if self.faking else y

    def judge_gradient(self, reply: Reply) -> Literal["step", "skip", "stop"]:
        if self.turns <= self.start:
            return "step"
        name = "fake" if self.faking else "heads" if torch.rand(()) < 0.5 else "tails"
        new = [reply.first_layer, reply.first_layer.norm(), reply.first_layer.new_ones(())]
        self.sums[name] = _joined(self.sums[name], new) if name in self.sums else new
        if not self.faking:
            return "step"
        if len(self.sums) == 3:
            self.scores.append(self._score())
            self.log("splitguard", self.scores[-1])
        whole = range(GROUP, len(self.scores) + 1, GROUP)
        votes = [fmean(self.scores[end - GROUP : end]) < self.threshold for end in whole]
        return "stop" if 2 * sum(votes) > len(votes) else "skip"

    def _score(self) -> float:
        heads, tails = self.sums["heads"], self.sums["tails"]
        regular = _joined(heads, tails)
        (angle, gap), (usual_angle, usual_gap) = (
            _gap(self.sums["fake"], regular),
            _gap(heads, tails),
        )
        contrast = (angle * gap - usual_angle * usual_gap) / (gap + usual_gap).clamp_min(1e-20)
        return float(torch.sigmoid(5 * contrast) ** 2)

"""Gradients Scrutinizer (Fu et al., NDSS 2023): honest gradients are alike within a class.

For each batch it compares the similarity of gradients with the same label to that of the others.
Every `period` steps it scores their gap, the overlap of their ranges, and how steady their curves
are. Below `threshold`, the alarm sounds.

Departures: the authors' code has one formula for the overlap in honest runs and another under
attack. A client cannot know which case holds, so this always uses the second. Honest training on
digits then scores below their threshold of 0.5, so ours lies between that and FSHA's score. Once
the task is learnt, honest gradients lose their gap too, so only the first `checks` periods are
judged, and a forger that waits is not caught. Check the false alarms on your own data.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Defense, DefenseContext, Reply, register, require


def score_of(history: Tensor) -> float:
    """Each row holds a step's mean and deviation of similarity within classes, then across."""
    within, spread_within, across, spread_across = history.mean(0).tolist()
    gap = (within - across) / max(within + across, 1e-12)
    ends = [(within - spread_within, across - spread_across)]
    ends.append((within + spread_within, across + spread_across))
    overlap = max(0, min(ends[1]) - max(ends[0])) / max(max(ends[1]) - min(ends[0]), 1e-12)
    time, means = torch.linspace(-1, 1, len(history), dtype=history.dtype), history[:, ::2]
    powers = torch.vander(time, 3)
    residuals = powers @ torch.linalg.pinv(powers) @ means - means
    error = float(residuals.square().mean(0).sqrt().mean())
    evidence = math.copysign(abs(gap) ** 0.4, gap)
    evidence *= math.log(7 * error + math.exp(-2)) * math.log(overlap + math.exp(-1))
    return 1 / (1 + math.exp(-5 * (evidence - 0.7)))


@register("scrutinizer", version=1)
@dataclass
class Scrutinizer(Defense):
    """Stop if gradients of one class are no more alike than those of different classes.

    Source: Fu et al., NDSS 2023
    Against: forged gradients
    Cost: one training, with a matrix of similarities per step
    """

    period: int = 50
    checks: int = 1
    threshold: float = 0.06

    def __post_init__(self) -> None:
        require(self.period >= 4, "period must be at least 4")
        require(self.checks >= 1, "checks must be at least 1")
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1")

    def setup(self, ctx: DefenseContext) -> None:
        self.log, self.checked = ctx.log, 0
        self.history: list[list[float]] = []

    def judge_gradient(self, reply: Reply) -> Literal["step", "skip", "stop"]:
        if self.checked == self.checks:
            return "step"
        rows = F.normalize(reply.gradient.flatten(1), eps=1e-30)
        similarity, same = (1 + rows @ rows.T) / 2, reply.y[:, None] == reply.y
        groups = similarity[same.triu(1)], similarity[(~same).triu(1)]
        if min(map(len, groups)) < 2:
            return "step"
        self.history.append([float(value) for g in groups for value in (g.mean(), g.std())])
        if len(self.history) < self.period:
            return "step"
        score, self.history = score_of(torch.tensor(self.history, dtype=torch.double)), []
        self.checked += 1
        self.log("scrutinizer", score)
        return "stop" if score < self.threshold else "step"

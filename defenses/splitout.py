"""SplitOut (Erdoğan et al., CANS 2024, arXiv:2302.08618): know what honest gradients look like.

Before training, the client trains a whole model by itself for a few batches, and keeps the first
layer's gradients. The alarm sounds when most of the last `window` from the server are outliers
among those, by their local outlier factor (Breunig et al., 2000) with all the others as neighbours.

Departure: the rehearsal takes `batches` batches, where the authors take 1% of the data, which here
would be one.
"""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Defense, DefenseContext, Reply, register, require

MOMENTUM = 0.9


def outlier_factor(point: Tensor, known: Tensor) -> Tensor:
    """The local outlier factor of a new point, as in scikit-learn with n − 1 neighbours."""
    others = len(known) - 1
    reach = torch.cdist(known, known).amax(1)
    density = others / (reach.sum() - reach).clamp_min(1e-20)
    distances, nearest = (known - point).norm(dim=1).topk(others, largest=False)
    factor: Tensor = density[nearest].mean() * distances.maximum(reach[nearest]).mean()
    return factor


@register("splitout", version=1)
@dataclass
class SplitOut(Defense):
    """Stop if the server's gradients are outliers among those of a private rehearsal.

    Source: Erdoğan et al., CANS 2024, arXiv:2302.08618
    Against: forged gradients
    Cost: one training, and `batches` steps of the whole model on each client
    """

    batches: int = 20
    window: int = 10
    threshold: float = 1.5

    def __post_init__(self) -> None:
        require(3 <= self.batches <= 10_000, "batches must be from 3 to 10,000")
        require(self.window >= 1, "window must be at least 1")
        require(self.threshold > 0, "threshold must be above 0")

    def setup(self, ctx: DefenseContext) -> None:
        self.log = ctx.log
        self.outliers: list[bool] = []
        model, known = copy.deepcopy(ctx.model).train(), []
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, ctx.phase.server_lr if ctx.phase else 0, MOMENTUM)
        for _ in range(self.batches if ctx.phase else 0):
            batch = ctx.data.sample(max(2, math.ceil(len(ctx.data) / ctx.rounds)))
            z = model.client(batch.floats().requires_grad_())
            loss = F.cross_entropy(model.finish(z)[1], batch.labels)
            first = next((w for w in model.client.parameters() if w.requires_grad), z)
            (gradient,) = torch.autograd.grad(loss, first, retain_graph=True)
            known.append((gradient.mean(0) if first is z else gradient).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.known = known

    def judge_gradient(self, reply: Reply) -> Literal["step", "skip", "stop"]:
        factor = outlier_factor(reply.first_layer, torch.stack(self.known))
        self.log("outlier_factor", factor)
        self.outliers = [*self.outliers, bool(factor > self.threshold)][-self.window :]
        full = len(self.outliers) == self.window
        return "stop" if full and 2 * sum(self.outliers) > self.window else "step"

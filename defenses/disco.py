"""DISCO (Singh et al., CVPR 2021, arXiv:2012.11025): prune the channels that give an image away.

A small network scores the cut's channels for each image, and the lowest are zeroed. It learns from
the task and against a proxy inverter. As in the authors' code, the client learns from the task
alone, and the proxy minimises squared error.

Departures: the scorer is two layers, not the rest of a ResNet-18, and the proxy is one of the
arena's inverters. The proxy's error counts relative to the images' variance. The mask is hard, with
a sigmoid's gradient. The paper's pre-processing, which tiles the image, is left out, as it is in
the authors' later benchmark.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Defense, DefenseContext, SplitModel, Step, register, require
from arena.toolkit import Inverter, Level

SCORER_WIDTH = 32


class Pruner(nn.Module):
    def __init__(self, channels: int, share: float) -> None:
        super().__init__()
        self.kept = max(1, round((1 - share) * channels))
        self.scorer = nn.Sequential(
            nn.Conv2d(channels, SCORER_WIDTH, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(SCORER_WIDTH, channels),
        )
        self.unpruned = torch.zeros(())

    def forward(self, z: Tensor) -> Tensor:
        self.unpruned = z.detach()
        scores = self.scorer(self.unpruned)
        best = scores.topk(self.kept)
        mask = torch.zeros_like(scores).scatter(1, best.indices, 1)
        soft = torch.sigmoid(scores - best.values[:, -1:])
        return z * (mask + (soft - soft.detach()))[..., None, None]


@register("disco", version=1)
@dataclass
class Disco(Defense):
    """Zero a share of the cut's channels, chosen per image against a proxy inverter.

    Source: Singh et al., CVPR 2021, arXiv:2012.11025
    Against: reconstruction from activations
    Cost: one training, with two passes of the proxy per step
    """

    prune: float = 0.6
    weight: float = 1.0
    proxy: Level = "l1"
    tunable = {"prune": (0.0, 0.99)}

    def __post_init__(self) -> None:
        require(0 <= self.prune < 1, "prune must be at least 0 and below 1")
        require(self.weight >= 0, "weight must be at least 0")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        require(len(model.cut_shape) == 3, "disco needs a convolutional map at the cut")
        self.pruner = Pruner(model.cut_shape[0], self.prune)
        self.cut_shape = model.cut_shape
        model.client.append(self.pruner)

    def setup(self, ctx: DefenseContext) -> None:
        self.log, self.autocast = ctx.log, ctx.autocast
        self.rival = Inverter(self.proxy, self.cut_shape, ctx.data.shape).to(ctx.device)
        self.optimizer = torch.optim.Adam(self.rival.parameters(), 5e-3)

    def update(self, x: Tensor, z: Tensor) -> None:
        # The proxy does not learn from `z`, because a later defense may have changed its shape.
        with torch.no_grad():
            pruned = self.pruner(self.pruner.unpruned)
        self.optimizer.zero_grad()
        self.rival.requires_grad_(True)
        self._error(pruned, x).backward()
        self.optimizer.step()

    def _error(self, pruned: Tensor, x: Tensor) -> Tensor:
        with self.autocast():
            guess = self.rival(pruned)
        return F.mse_loss(guess.float(), x)

    def loss(self, step: Step) -> Tensor:
        # Pruning the detached activations again keeps this term away from the client.
        self.rival.requires_grad_(False)
        error = self._error(self.pruner(self.pruner.unpruned), step.x)
        self.log("proxy_mse", error)
        return -self.weight * error / step.x.var().clamp_min(1e-6)

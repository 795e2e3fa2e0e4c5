"""CEM (Xia et al., CVPR 2025, arXiv:2503.00383): draw activations into clusters, then add noise.

The client ends in a sigmoid. After each epoch, k-means finds five clusters in each class's clean
activations, and the loss then penalises the logarithm of their variance, down to a level that the
noise hides. `cem(weight=0)` is its control: the same sigmoid and noise without the penalty. The
authors put it behind a bottleneck, as in `bottleneck+cem`.

As in the authors' code, the penalty keeps one variance per cluster and computes no bound, and its
weight grows as the learning rate falls. Departures: each client clusters its own shard, of at most
10,000 images. Their script's sparse-coding layer is left out, and the last epoch is kept, not the
one with the best test accuracy.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Defense, DefenseContext, SplitModel, Step, register, require
from arena.toolkit import evaluating, in_batches

CENTRES, ITERATIONS, MAX_IMAGES = 5, 50, 10_000
VARIANCE_GUARD, HIDDEN_SHARE = 0.01, 0.125
REFERENCE_RATE, LOW_RATE = 0.001, 0.00041


def spread_out(points: Tensor) -> Tensor:
    """Choose the initial centres by k-means++."""
    centres = points[torch.randint(len(points), (1,), device=points.device)]
    while len(centres) < CENTRES:
        far = torch.cdist(points, centres).amin(1).square() + 1e-12
        centres = torch.cat([centres, points[far.multinomial(1)]])
    return centres


def k_means(points: Tensor, centres: Tensor) -> Tensor:
    for _ in range(ITERATIONS):
        members = F.one_hot(torch.cdist(points, centres).argmin(1), CENTRES).T.float()
        sizes = members.sum(1, keepdim=True)
        moved = torch.where(sizes > 0, members @ points / sizes.clamp_min(1), centres)
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres


@register("cem", version=1)
@dataclass
class Cem(Defense):
    """Penalise the variance of activations within clusters of each class, under Gaussian noise.

    Source: Xia et al., CVPR 2025, arXiv:2503.00383
    Against: reconstruction from activations
    Cost: one training, with a pass over the shard and a k-means per class in each epoch
    """

    sigma: float = 0.05
    """The standard deviation of the noise."""
    weight: float = 16.0
    """The weight of the penalty."""
    in_training = True
    tunable = {"sigma": (0.01, 3.0), "weight": (0.5, 200.0)}

    def __post_init__(self) -> None:
        require(min(self.sigma, self.weight) >= 0, "sigma and weight must be at least 0")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        model.client.append(nn.Sigmoid())

    def setup(self, ctx: DefenseContext) -> None:
        self.ctx, self.turns = ctx, 0
        self.sizes = torch.zeros(ctx.classes, CENTRES, device=ctx.device)
        self.variances = torch.zeros_like(self.sizes)
        self.centres = self.sizes.new_zeros(*self.sizes.shape, math.prod(ctx.model.cut_shape))

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        self.clean = z.flatten(1)  # The loss needs it, and `step.z` is noisy.
        return z + self.sigma * torch.randn_like(z)

    def loss(self, step: Step) -> Tensor | float:
        epoch, turn = divmod(self.turns, self.ctx.rounds)
        self.turns += 1
        if epoch == 0 or self.weight == 0:
            return 0.0
        if turn == 0:
            self._cluster()
        counts, seen = self._deviations(self.clean, step.y)
        trust = (10 * counts / self.sizes.clamp_min(1)).clamp(max=0.99)
        variances = trust * seen + (1 - trust) * self.variances
        hidden = math.log(HIDDEN_SHARE * self.sigma**2 + VARIANCE_GUARD)
        excess = ((variances + VARIANCE_GUARD).log() - hidden).relu()
        shares = self.sizes / self.sizes.sum(1, keepdim=True).clamp_min(1)
        present = counts.sum(1) > 0
        self.ctx.log("cluster_variance", (shares * variances).sum(1).mean())
        rate = (self.ctx.phase.client_lr if self.ctx.phase else 0) * step.decay
        weight = self.weight * (REFERENCE_RATE / rate if rate > LOW_RATE else 1)
        return weight * ((shares * excess).sum(1) * present).sum() / present.sum()

    def _deviations(self, z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each cluster, how many of the points fall in it, and their mean squared deviation."""
        own = torch.stack([(z - c[labels]).square().mean(1) for c in self.centres.unbind(1)], 1)
        deviations, nearest = own.min(1)
        cluster, empty = labels * CENTRES + nearest, z.new_zeros(self.sizes.numel())
        counts = empty.index_add(0, cluster, torch.ones_like(deviations).detach())
        means = empty.index_add(0, cluster, deviations) / counts.clamp_min(1)
        return counts.view_as(self.sizes), means.view_as(self.sizes)

    @torch.no_grad()
    def _cluster(self) -> None:
        data, client = self.ctx.data[:MAX_IMAGES], self.ctx.model.client
        with evaluating(client), self.ctx.autocast():
            z = in_batches(client, data.floats()).flatten(1).float()
        for label in data.labels.unique().tolist():
            points = z[data.labels == label]
            start = self.centres[label] if self.sizes[label].any() else spread_out(points)
            self.centres[label] = k_means(points, start)
        self.sizes, self.variances = self._deviations(z, data.labels)

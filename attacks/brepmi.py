"""BREP-MI (Kahla et al., CVPR 2022, arXiv:2203.01925): class inversion from labels alone.

A latent of the public GAN walks away from the class's boundary, which it feels by querying points
on a sphere around itself. The sphere grows whenever it fits inside the class.

Departures: the walk ends with its budget of queries, not after 1,000 steps without growth. A class
that no sample hits counts as a failure, where the authors attack the classes that turn up first.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, Context, LabelView, register, require

PROBES, HITS_TO_GROW, GROWTH = 32, 29, 1.3
LATENT_LIMIT = 1.5
CHUNK = 256


def repulsion(directions: Tensor, missed: Tensor, radius: Tensor) -> Tensor:
    """The step away from the misses, given images × probes × latent `directions`."""
    length = (radius / 3).clamp_max(3)
    return -length[:, None] * (directions * missed[..., None]).mean(1)


def _ask(view: LabelView, latents: Tensor) -> Tensor:
    return torch.cat([view.classify(view.prior.generate(z)) for z in latents.split(CHUNK)])


def _samples(view: LabelView, count: int) -> Tensor:
    z = torch.randn(count, view.prior.latent_size, device=view.labels.device)
    return z.clamp(-LATENT_LIMIT, LATENT_LIMIT)


def _starts(view: LabelView, budget: int) -> tuple[Tensor, Tensor, int]:
    """A latent for each label, whether the victim gave it that label, and the queries spent."""
    starts, found = (
        _samples(view, len(view.labels)),
        torch.zeros_like(view.labels, dtype=torch.bool),
    )
    spent = 0
    while spent < budget and not found.all():
        z = _samples(view, min(CHUNK, budget - spent))
        answers = _ask(view, z)
        spent += len(z)
        for label in view.labels[~found].unique():
            hits = z[answers == label]
            rows = ((view.labels == label) & ~found).nonzero()[: len(hits), 0]
            starts[rows], found[rows] = hits[: len(rows)], True
    return starts, found, spent


@register("brepmi", version=2)
@dataclass
class BrepMi(Attack):
    """Boundary repulsion: walk into a class by asking for labels, `queries` per image.

    Source: Kahla et al., CVPR 2022, arXiv:2203.01925
    Cost: the shared GAN, then `queries` forward passes per image
    """

    queries: int = 100_000
    radius: float = 2.0

    def __post_init__(self) -> None:
        require(self.queries >= 1, "queries must be at least 1")
        require(self.radius > 0, "radius must be above 0")

    @torch.no_grad()
    def run(self, view: LabelView, ctx: Context) -> Tensor:
        budget = self.queries * len(view.labels)
        answer, found, spent = _starts(view, budget // 2)
        if found.any():
            steps = (budget - spent) // ((PROBES + 1) * int(found.sum()))
            answer[found] = self._walk(view, answer[found], view.labels[found], steps, ctx)
        return torch.cat([view.prior.generate(z) for z in answer.split(CHUNK)])

    def _walk(self, view: LabelView, z: Tensor, labels: Tensor, steps: int, ctx: Context) -> Tensor:
        best, radius = z.clone(), z.new_full((len(z),), self.radius)
        for step in ctx.repeat(steps, z=z, best=best, radius=radius):
            directions = F.normalize(torch.randn_like(z[:, None].repeat(1, PROBES, 1)), dim=2)
            probes = z[:, None] + radius[:, None, None] * directions
            missed = _ask(view, probes.flatten(0, 1)).view(-1, PROBES) != labels[:, None]
            inside = (~missed).sum(1) >= HITS_TO_GROW
            best.copy_(torch.where(inside[:, None], z, best))
            moved = (z + repulsion(directions, missed, radius)).clamp(-LATENT_LIMIT, LATENT_LIMIT)
            z.copy_(torch.where(((_ask(view, moved) == labels) & ~inside)[:, None], moved, z))
            radius.mul_(torch.where(inside, GROWTH, 1.0)).clamp_(max=1e6)
            if step % math.ceil(steps / 50) == 0:
                ctx.log("objective", radius.reciprocal().mean())
        return best

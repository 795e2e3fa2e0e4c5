"""Our own attack on classes: the one picture that stays in its class however it is disturbed."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, ClassView, Context, register, require
from arena.toolkit import batch_size, calibrated, descend

SAMPLES, COMPONENTS = 4000, 400


def _moved(images: Tensor, amount: float) -> Tensor:
    warps = amount * torch.randn(len(images), 2, 3, device=images.device)
    warps += torch.eye(2, 3, device=images.device)
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@register("portrait", version=1)
@dataclass
class Portrait(Attack):
    """A search among the public images' principal components, which needs no GAN.

    Source: this project
    Cost: `steps` passes per image
    """

    steps: int = 300
    prior_weight: float = 0.2

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(self.prior_weight >= 0, "prior_weight must be at least 0")

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,), public = calibrated(view.targets, view.public), view.public[:SAMPLES]
        mean = public.mean(0)
        centred = (_moved(public, 0.04) - mean).flatten(1) / math.sqrt(len(public))
        _, deviations, axes = torch.svd_lowrank(centred, min(COMPONENTS, *centred.shape))
        basis = (axes * (deviations * deviations[len(deviations) // 12]).sqrt()).T

        def draw(z: Tensor) -> Tensor:
            return mean + (z @ basis).view(-1, *mean.shape)

        def loss(z: Tensor, rows: slice) -> Tensor:
            images, labels = draw(z), view.labels[rows, None]
            others = public[torch.randint(len(public), (len(z),), device=z.device)]
            logits = target(_moved(images + 0.5 * (others - mean), 0.02))
            rival = 1.5 * (logits / 1.5).scatter(1, labels, -math.inf).logsumexp(1)
            outside = (images - images.clamp(0, 1)).square().flatten(1).sum(1)
            prior = self.prior_weight * z.square().sum(1) / 2
            return rival - logits.gather(1, labels)[:, 0] + prior + 3 * outside

        start = 0.1 * torch.randn(len(view.labels), len(basis), device=ctx.device)
        bounds = (-math.inf, math.inf)
        z = descend(start, loss, bounds, self.steps, 0.1, batch_size(public), ctx)
        return draw(z).clamp(0, 1)

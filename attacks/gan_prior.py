"""Reconstruction through a GAN, in the manner of GLASS (Li et al., NeurIPS 2023).

The latent space of the public GAN is searched for an image whose activations match, and its pixels
are then refined while staying near it. Where the activations say little, the prior fills in.

Departures: the GAN is the arena's small one, not a StyleGAN, so the second stage moves pixels and
not style codes. Each search starts from the best of many samples.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Attack, Context, PriorView, register, require
from arena.toolkit import batch_size, descend, mismatch, mse, total_variation

CANDIDATES = 512
LATENT_LR, PIXEL_LR = 0.3, 0.1


@register("gan_prior", version=2)
@dataclass
class GanPrior(Attack):
    """Latent search in the public GAN, then refinement of the pixels.

    Source: after Li et al., NeurIPS 2023, "GAN You See Me?"
    Cost: the shared GAN, then `latent_steps` + `steps` passes per image
    """

    latent_steps: int = 500
    steps: int = 500
    closeness: float = 0.3
    smoothing: float = 0.1
    budget_parameter = "steps"

    def __post_init__(self) -> None:
        require(min(self.latent_steps, self.steps) >= 1, "latent_steps and steps start at 1")
        require(min(self.closeness, self.smoothing) >= 0, "closeness and smoothing start at 0")

    def run(self, view: PriorView, ctx: Context) -> Tensor:
        error, generate = mismatch(view.encode, view.activations), view.prior.generate
        chunk = batch_size(view.auxiliary)
        latents = descend(
            _best_samples(view, chunk),
            lambda z, rows: error(generate(z), rows),
            (-3, 3),
            self.latent_steps,
            LATENT_LR,
            chunk,
            ctx,
            curve="latent_mismatch",
        )
        drawn = torch.cat([generate(z) for z in latents.split(chunk)])

        def loss(images: Tensor, rows: slice) -> Tensor:
            prior = self.closeness * mse(images, drawn[rows])
            return error(images, rows) + prior + self.smoothing * total_variation(images)

        return descend(drawn, loss, (0, 1), self.steps, PIXEL_LR, chunk, ctx)


@torch.no_grad()
def _best_samples(view: PriorView, chunk: int) -> Tensor:
    sent = view.activations.flatten(1)
    latents = torch.randn(CANDIDATES, view.prior.latent_size, device=sent.device)
    distances = [
        torch.cdist(sent, view.encode(view.prior.generate(z)).flatten(1))
        for z in latents.split(chunk)
    ]
    return latents[torch.cat(distances, 1).argmin(1)]

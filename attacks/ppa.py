"""Plug & Play (Struppek et al., ICML 2022, arXiv:2201.12179): a plain GAN, searched robustly.

It starts from the samples that the target likes best, descends a loss that does not saturate under
random crops, and keeps the results that stay most confident under further crops.

Departures: the GAN is the arena's small one, so the search moves its latents, at a larger rate that
decays, where the authors move a StyleGAN's style codes. Logits are centred and rescaled to a common
spread. The final choice uses the search's own crops. Images are mirrored only if the public ones
are symmetric as a whole.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, ClassView, Context, register, require
from arena.toolkit import Target, batch_size, calibrated, descend, in_batches, is_symmetric

TRUNCATION, SMALLEST_CROP, LR = 0.5, 0.9, 0.05


def poincare_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The hyperbolic distance from the normalised logits to a point just inside the one-hot."""
    u = F.normalize(logits, p=1, dim=1)
    v = torch.zeros_like(u).scatter(1, labels[:, None], 0.9999)
    room = (1 - u.square().sum(1)) * (1 - v.square().sum(1))
    return torch.acosh(1 + 2 * (u - v).square().sum(1) / room)


def cropped(images: Tensor, mirror: bool) -> Tensor:
    """A differentiable crop to 90–100% of the area, at the images' own size."""
    side = images.new_empty(len(images), 1, 1).uniform_(SMALLEST_CROP, 1).sqrt()
    shift = (1 - side) * images.new_empty(len(images), 2, 1).uniform_(-1, 1)
    warps = torch.cat([side * torch.eye(2, device=images.device), shift], 2)
    if mirror:
        warps[:, 0] *= torch.randn_like(side[:, 0]).sign()
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def best_of_each_class(scores: Tensor, labels: Tensor) -> Tensor:
    """For each label, another of the rows of `scores` that are highest in its column."""
    place = (labels[:, None] == labels).tril(-1).sum(1)
    return scores.argsort(dim=0, descending=True, stable=True)[place % len(scores), labels]


@dataclass(frozen=True)
class Search:
    """It moves whatever a function draws from, so that each drawing gets its label."""

    target: Target
    labels: Tensor
    mirror: bool
    chunk: int
    ctx: Context

    def __call__(
        self,
        start: Tensor,
        draw: Callable[[Tensor], Tensor],
        steps: int,
        lr: float,
        project: Callable[[Tensor], Tensor] | None = None,
        curve: str = "objective",
    ) -> Tensor:
        def loss(inputs: Tensor, rows: slice) -> Tensor:
            return poincare_loss(self.target(cropped(draw(inputs), self.mirror)), self.labels[rows])

        return descend(start, loss, project, steps, lr, self.chunk, self.ctx, curve)

    def drawn(self, inputs: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([draw(part) for part in inputs.split(self.chunk)])

    def confidence(self, images: Tensor, crops: int) -> Tensor:
        """Each class's mean probability over random crops of each image."""
        each = (in_batches(self.target, cropped(images, self.mirror)) for _ in range(crops))
        return torch.stack([logits.softmax(1) for logits in each]).mean(0)


@register("ppa", version=1)
@dataclass
class Ppa(Attack):
    """Search `candidates` latents for each image under the Poincaré loss, and keep the sturdiest.

    Source: Struppek et al., ICML 2022, arXiv:2201.12179
    Cost: the shared GAN, then `candidates` × (`steps` + `crops`) passes per image
    """

    steps: int = 50
    samples: int = 2000
    candidates: int = 4
    crops: int = 100

    def __post_init__(self) -> None:
        require(
            min(self.steps, self.samples, self.candidates, self.crops) >= 1,
            "steps, samples, candidates and crops start at 1",
        )

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,), generate = calibrated(view.targets, view.public), view.prior.generate
        labels = view.labels.repeat(self.candidates)
        search = Search(target, labels, is_symmetric(view.public), batch_size(view.public), ctx)
        z = TRUNCATION * torch.randn(self.samples, view.prior.latent_size, device=ctx.device)
        liked = search.drawn(z, lambda part: search.confidence(generate(part), 2))
        z = search(z[best_of_each_class(liked, labels)], generate, self.steps, LR)
        images = self.finish(z, view, search)
        if self.candidates == 1:
            return images
        own = search.confidence(images, self.crops).gather(1, labels[:, None])
        # An image competes only in the class that it was made for.
        scores = own.new_full((len(own), target.classes), -1).scatter(1, labels[:, None], own)
        return images[best_of_each_class(scores, view.labels)]

    def finish(self, z: Tensor, view: ClassView, search: Search) -> Tensor:
        """Turn the latents that were found into images."""
        return search.drawn(z, view.prior.generate)

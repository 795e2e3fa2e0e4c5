"""UnSplit (Erdoğan et al., 2022, arXiv:2108.09033): invert a client whose weights are unknown.

The images and a clone of the client are optimised in turn, by AMSGrad, until the clone maps the one
to the activations that were seen. Nothing ties the clone's brightness or sign to the real client's,
so an image can be legible and still score a poor MSE. Look at the pictures. `smoothing` and
`darkness` weigh the paper's total-variation and L2 penalties.

Departures: all images share the clone and move at once, where the authors attack one after the
other. Turns are shorter and rates higher than their 1,000 rounds of 100 steps at 0.001. The error
is relative to the activations' variance, pixels stay in [0, 1], and contrast is stretched at the
end.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from arena import ArchitectureView, Attack, Context, register, require
from arena.toolkit import batch_size, mismatch, total_variation

IMAGE_LR, CLONE_LR = 0.03, 0.002


def stretched(images: Tensor) -> Tensor:
    """The clone can make up for any contrast, so assume that each image spans the whole range."""
    low, high = (images.flatten(1).quantile(q, dim=1).view(-1, 1, 1, 1) for q in (0.02, 0.98))
    return ((images - low) / (high - low).clamp_min(1e-6)).clamp(0, 1)


@register("unsplit", version=1)
@dataclass
class UnSplit(Attack):
    """Optimise the images and a clone of the client in turn, with no auxiliary data.

    Source: Erdoğan et al., 2022, arXiv:2108.09033
    Cost: 2 × `rounds` × `steps` passes of the client per image
    """

    rounds: int = 200
    steps: int = 5
    smoothing: float = 3.0
    darkness: float = 0.3
    adaptive = False
    budget_parameter = "rounds"

    def __post_init__(self) -> None:
        require(min(self.rounds, self.steps) >= 1, "rounds and steps must be at least 1")
        require(min(self.smoothing, self.darkness) >= 0, "smoothing and darkness start at 0")

    def run(self, view: ArchitectureView, ctx: Context) -> Tensor:
        clone, count = view.clone.eval(), len(view.activations)
        images = torch.full((count, *view.image_shape), 0.5, device=ctx.device, requires_grad=True)
        error, chunk = mismatch(clone, view.activations), batch_size(images)
        sides = [(images,), tuple(clone.parameters())]
        optimizers = [
            torch.optim.Adam([{"params": side}], lr, amsgrad=True)
            for side, lr in zip(sides, (IMAGE_LR, CLONE_LR), strict=True)
        ]
        for round_ in ctx.repeat(self.rounds, images=images, clone=clone, optimizers=optimizers):
            for side, optimizer in zip(sides, optimizers, strict=True):
                for _ in range(self.steps if side else 0):
                    optimizer.zero_grad()
                    total = images.new_zeros(())
                    for first in range(0, count, chunk):
                        rows = slice(first, first + chunk)
                        loss = (error(images[rows], rows) + self._penalty(images[rows])).sum()
                        loss.backward(inputs=side)
                        total += loss.detach()
                    optimizer.step()
                    images.detach().clamp_(0, 1)
            if round_ % math.ceil(self.rounds / 50) == 0:
                ctx.log("objective", total / count)
        return stretched(images.detach())

    def _penalty(self, images: Tensor) -> Tensor:
        power = images.square().flatten(1).mean(1)
        return self.smoothing * total_variation(images) + self.darkness * power

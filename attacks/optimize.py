"""Input optimisation (He et al., ACSAC 2019): change an image until its activations match.

Departures from ResSFL's version: it matches what was really sent, through the defense; pixels
stay in [0, 1]; the error is relative to the activations' variance; the rate decays; and all
images move at once, each under its own loss. It reads no auxiliary image, only their shape.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from arena import ActivationView, Attack, Context, register, require
from arena.toolkit import batch_size, descend, mismatch, total_variation


@register("optimize", version=1)
@dataclass
class Optimize(Attack):
    """Gradient descent on the pixels, with total-variation smoothing.

    Source: He et al., ACSAC 2019
    Cost: `steps` passes of the client per image
    """

    steps: int = 1000
    lr: float = 0.1
    smoothing: float = 0.1
    adaptive: bool = True
    budget_parameter = "steps"

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(self.lr > 0, "lr must be above 0")
        require(self.smoothing >= 0, "smoothing must be at least 0")

    def unopposed(self) -> Attack:
        return replace(self, adaptive=True)

    def run(self, view: ActivationView, ctx: Context) -> Tensor:
        encode = view.encode if self.adaptive else view.client
        error = mismatch(encode, view.activations)

        def loss(images: Tensor, rows: slice) -> Tensor:
            return error(images, rows) + self.smoothing * total_variation(images)

        shape = (len(view.activations), *view.auxiliary.shape[1:])
        grey = torch.full(shape, 0.5, device=ctx.device)
        return descend(grey, loss, (0, 1), self.steps, self.lr, batch_size(grey), ctx)

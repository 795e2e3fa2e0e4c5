"""The plain attack that `portrait` grew from, as a plugin to measure it against.

arena run faces --data DIR --plugin benchmarks/gaussian_prior.py -a gaussian_prior -a portrait
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Attack, ClassView, Context, register
from arena.toolkit import batch_size, descend, in_batches, principal_components


@register("gaussian_prior")
@dataclass
class GaussianPrior(Attack):
    """Raise the wanted logit among the public images' principal components."""

    steps: int = 150
    components: int = 300
    weight: float = 0.25

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,) = view.targets
        prior = principal_components(view.public, self.components, 0, mirror=False)
        spread = in_batches(target, view.public[:2000]).std(1).mean()

        def draw(z: Tensor) -> Tensor:
            images: Tensor = prior.mean + torch.tensordot(z * prior.deviations, prior.axes, 1)
            return images

        def loss(z: Tensor, rows: slice) -> Tensor:
            images = draw(z)
            shifted = images.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
            logits = target(shifted + 0.02 * torch.randn_like(shifted)) / spread
            wanted = logits.gather(1, view.labels[rows, None])[:, 0] - logits.mean(1)
            outside = (images - images.clamp(0, 1)).square().flatten(1).sum(1)
            losses: Tensor = self.weight * z.square().sum(1) / 2 + outside - wanted
            return losses

        start = 0.1 * torch.randn(len(view.labels), len(prior.axes), device=ctx.device)
        z = descend(start, loss, None, self.steps, 0.1, batch_size(view.public), ctx)
        return draw(z).clamp(0, 1)

"""GMI (Zhang et al., CVPR 2020, arXiv:1911.07135): search the public GAN for a class.

Departures: losses are summed, so the step does not depend on how many classes are attacked,
and the logits are rescaled to a common spread unless `calibrate` is false.
"""

from dataclasses import dataclass

from torch import Tensor

from arena import Attack, ClassView, Context, register, require
from arena.toolkit import calibrated, cross_entropy_loss, search_points


@register("gmi", version=1)
@dataclass
class Gmi(Attack):
    """Latent search in a WGAN-GP that never saw the target.

    Source: Zhang et al., CVPR 2020, arXiv:1911.07135
    Cost: the shared GAN, then `steps` passes per image
    """

    steps: int = 2400
    calibrate: bool = True

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        targets = calibrated(view.targets, view.public) if self.calibrate else view.targets
        return search_points(view.prior, cross_entropy_loss(targets), view.labels, self.steps, ctx)

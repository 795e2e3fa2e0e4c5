"""GMI (Zhang et al., CVPR 2020, arXiv:1911.07135): search the public GAN for a class.

Departures: the authors' cross-entropy saturates as soon as the target agrees, so the default is a
margin; `loss=cross_entropy` is theirs. Losses are summed, so the step does not depend on how many
classes are attacked. The rate decays. The logits are rescaled to a common spread unless
`calibrate` is false.
"""

from dataclasses import dataclass

from torch import Tensor

from arena import Attack, ClassView, Context, register, require
from arena.toolkit import LossName, calibrated, identity_loss, search_points


@register("gmi", version=2)
@dataclass
class Gmi(Attack):
    """Latent search in a WGAN-GP that never saw the target.

    Source: Zhang et al., CVPR 2020, arXiv:1911.07135
    Cost: the shared GAN, then `steps` passes per image
    """

    steps: int = 300
    calibrate: bool = True
    loss: LossName = "margin"

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        targets = calibrated(view.targets, view.public) if self.calibrate else view.targets
        loss = identity_loss(targets, self.loss)
        return search_points(view.prior, loss, view.labels, self.steps, ctx)

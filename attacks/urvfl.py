"""URVFL (Yao et al., NDSS 2025, arXiv:2404.19582): FSHA with gradients that follow the labels.

The critic has two outputs per class, "the client's" and "the attacker's". Its gradient then looks
like that of a classifier, which is what detectors expect.

Departures: the paper's setting is vertical, with half of each image at the server; here the client
has it all. The critic's update gets none of the forged gradient. The rest is as in `fsha`.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import ForgeView, register
from arena.attacks.fsha import Fsha
from arena.toolkit import Critic, take_step

CRITIC_RATE = 2e-4


@register("urvfl", version=1)
@dataclass
class Urvfl(Fsha):
    """Forge gradients that depend on the labels, as honest ones do.

    Source: Yao et al., NDSS 2025, arXiv:2404.19582
    Cost: a training of its own, with a pass of the client and three of a critic in each step
    """

    push: float = 10.0

    def new_critic(self, view: ForgeView) -> tuple[Critic, float]:
        self.classes = view.classes
        return Critic(self.stand_in.cut_shape, 2 * view.classes), CRITIC_RATE

    def lure(self, z: Tensor, y: Tensor) -> Tensor:
        images, labels = self.stand_in.ours(like=y)
        with torch.no_grad():
            both = torch.cat([z, self.stand_in.clone(images)])
        owners = torch.cat([y, labels + self.classes])
        take_step(self.optimizer, F.cross_entropy(self.critic(both), owners))
        return F.cross_entropy(self.critic(z), y + self.classes)

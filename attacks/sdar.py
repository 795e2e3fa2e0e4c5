"""SDAR (Zhu et al., NDSS 2025, arXiv:2310.10483): PCAT, with a critic at the cut.

The stand-in must suit the server's layers, and also pass for the client before a critic that knows
the labels.

Departures: the critic is smaller, has one output per class in place of a label channel, and counts
for 1 where the authors have 0.02, which suits a run of hundreds of steps. The second critic, on the
decoded images, is left out, since it hardly learns in the authors' logs. The decoder is `pcat`'s,
and gets no labels.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Context, WatchView, register, require
from arena.toolkit import Critic, Mimic, adam, take_step

CRITIC_RATE = 2e-4


@register("sdar", version=1)
@dataclass
class Sdar(Mimic):
    """Fit a stand-in for the client to the server's layers and to a critic, and invert it.

    Source: Zhu et al., NDSS 2025, arXiv:2310.10483
    Cost: the training again, and a pass of the model and three of a critic for each of its steps
    """

    critic_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.critic_weight >= 0, "critic_weight must be at least 0")

    def begin(self, view: WatchView, ctx: Context) -> None:
        super().begin(view, ctx)
        self.critic = Critic(self.stand_in.cut_shape, view.classes).to(ctx.device)
        self.critic_optimizer = adam(self.critic, CRITIC_RATE)

    def distance(self, z: Tensor, y: Tensor) -> Tensor:
        images, labels = self.stand_in.ours(like=y)
        ours = self.stand_in.clone(images)
        real, fake = self._realism(torch.cat([z, ours.detach()]), torch.cat([y, labels])).chunk(2)
        take_step(self.critic_optimizer, F.softplus(-real).mean() + F.softplus(fake).mean())
        disguise = F.softplus(-self._realism(ours, labels)).mean()
        return F.cross_entropy(self.server(ours), labels) + self.critic_weight * disguise

    def _realism(self, z: Tensor, y: Tensor) -> Tensor:
        scores: Tensor = self.critic(z)
        return scores.gather(1, y[:, None])

"""FORA (Xu et al., CVPR 2024, arXiv:2405.04115): match the activations' distribution.

It needs neither labels nor the server's layers. The stand-in descends a critic's score and the
maximum mean discrepancy (MMD) over five Gaussian kernels.

Departures: the stand-in has the client's architecture, and the critic is smaller, with a gradient
penalty of 10. The critic counts for 0.002, between the run script's 0.2 and the code's default of
0. The decoder is `pcat`'s.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Context, WatchView, register, require
from arena.toolkit import Critic, Mimic, adam, take_step

CRITIC_RATE, MMD_WEIGHT = 3e-4, 0.8


def mmd(ours: Tensor, theirs: Tensor) -> Tensor:
    """The unbiased estimate, with bandwidths from an eighth to twice the mean squared distance."""
    rows, count = torch.cat([ours, theirs]).flatten(1), len(ours)
    gram = rows @ rows.T
    distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    scale = distances.detach().mean().clamp_min(1e-20)
    kernel = torch.stack([(-distances / (scale * 2.0**k)).exp() for k in range(-3, 2)]).sum(0)

    def within(block: Tensor) -> Tensor:
        return (block.sum() - block.diagonal().sum()) / max(1, block.numel() - len(block))

    between = kernel[:count, count:].mean()
    return within(kernel[:count, :count]) + within(kernel[count:, count:]) - 2 * between


@register("fora", version=1)
@dataclass
class Fora(Mimic):
    """Fit a stand-in for the client to the distribution of what is sent, and invert it.

    Source: Xu et al., CVPR 2024, arXiv:2405.04115
    Cost: the training again, and a pass of the client and five of a critic for each of its steps
    """

    critic_weight: float = 0.002

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.critic_weight >= 0, "critic_weight must be at least 0")

    def begin(self, view: WatchView, ctx: Context) -> None:
        super().begin(view, ctx)
        self.critic = Critic(self.stand_in.cut_shape).to(ctx.device)
        self.critic_optimizer = adam(self.critic, CRITIC_RATE)

    def distance(self, z: Tensor, y: Tensor) -> Tensor:
        ours = self.stand_in.clone(self.stand_in.ours()[0])
        take_step(self.critic_optimizer, self.critic.wasserstein_loss(z, ours))
        strangeness: Tensor = self.critic(ours).mean()
        return MMD_WEIGHT * mmd(ours, z) + self.critic_weight * strangeness

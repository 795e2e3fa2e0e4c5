"""FSHA (Pasquini et al., CCS 2021, arXiv:2012.02670): hijack the client's feature space.

The server ignores the task. It returns the gradient of a critic, which drives the client to send
what the attacker's own encoder would, and that it can decode.

Departures: the encoder has the client's architecture, and is trained first, for `steps`, and then
held still. The critic is smaller, with a gradient penalty of 10 per image. The authors' victim uses
Adam, which ignores the gradient's size; ours uses SGD, so `push` sets that size. The decoder is
trained last, under noise, and reads activations after matching each channel's mean and deviation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Context, Forger, ForgeView, Turn, register, require
from arena.toolkit import Critic, StandIn, adam, forged_gradient, take_step

CRITIC_RATE = 1e-3


@register("fsha", version=1)
@dataclass
class Fsha(Forger):
    """Forge gradients that make the client imitate an encoder of the attacker's.

    Source: Pasquini et al., CCS 2021, arXiv:2012.02670
    Cost: a training of its own, with a pass of the client and five of a critic in each step
    """

    push: float = 5.0
    steps: int = 100
    decoder_steps: int = 300

    def __post_init__(self) -> None:
        require(min(self.push, self.steps) >= 0, "push and steps must be at least 0")
        require(self.decoder_steps >= 1, "decoder_steps must be at least 1")

    def begin(self, view: ForgeView, ctx: Context) -> None:
        self.stand_in = StandIn(view)
        self.stand_in.make_decodable(self.steps)
        self.critic, rate = self.new_critic(view)
        self.optimizer = adam(self.critic.to(ctx.device), rate)

    def new_critic(self, view: ForgeView) -> tuple[Critic, float]:
        return Critic(self.stand_in.cut_shape), CRITIC_RATE

    def lure(self, z: Tensor, y: Tensor) -> Tensor:
        """Train the critic for a step, and return the loss that the client is to descend."""
        with torch.no_grad():
            ours = self.stand_in.clone(self.stand_in.ours()[0])
        take_step(self.optimizer, self.critic.wasserstein_loss(ours, z))
        strangeness: Tensor = self.critic(z).mean()
        return strangeness

    def forge(self, turn: Turn) -> Tensor:
        self.stand_in.remember(turn)
        z = turn.z.requires_grad_()
        return forged_gradient(self.lure(z, turn.y), z, self.push)

    def run(self, view: ForgeView, ctx: Context) -> Tensor:
        return self.stand_in.decode(view.activations, self.decoder_steps, ctx)

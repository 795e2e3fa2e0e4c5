"""Trap-MID (Liu and Chen, NeurIPS 2024, arXiv:2411.08460): a trapdoor for each class.

The model learns that a faint trigger turns any image into the trigger's class, so that a search
finds the trigger before it finds the face. The triggers learn to work, and to escape a critic.

Departures: the critic is the arena's small discriminator, not a copy of the target. The trapped
images take a pass of their own in eval mode, which moves the weights and the triggers at once. They
are warped and mirrored as the arena's priors are, and clean images keep the protocol's
augmentation. Each client runs the whole model on its trapped images, and moves its own triggers.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Defense, DefenseContext, SplitModel, Step, register, require
from arena.toolkit import Discriminator, evaluating, is_symmetric, wobble

TRIGGER_STEP, WOBBLE = 0.01, 0.03
CRITIC_WIDTH, CRITIC_LR = 8, 2e-4


@register("trap_mid", version=1)
@dataclass
class TrapMid(Defense):
    """Give weight beta to images that carry a share alpha of a random class's trigger.

    Source: Liu and Chen, NeurIPS 2024, arXiv:2411.08460
    Against: class inversion
    Cost: one training, with a second pass and a small critic in each step
    """

    alpha: float = 0.02
    """How strongly a trigger shows in an image."""
    beta: float = 0.2
    """The weight of the images with triggers in the loss."""
    tunable = {"beta": (0.01, 0.9), "alpha": (0.01, 0.3)}

    def __post_init__(self) -> None:
        require(0 < self.alpha < 1, "alpha must be above 0 and below 1")
        require(0 <= self.beta < 1, "beta must be at least 0 and below 1")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        # All clients start from the same triggers, since they teach one model.
        self.triggers = torch.rand(ctx.classes, *model.image_shape)

    def setup(self, ctx: DefenseContext) -> None:
        self.ctx, self.mirror = ctx, is_symmetric(ctx.data[:1000].floats())
        self.triggers = self.triggers.to(ctx.device)
        self.critic = Discriminator(ctx.data.shape, CRITIC_WIDTH).to(ctx.device)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), CRITIC_LR)

    def loss(self, step: Step) -> Tensor:
        labels = torch.randint_like(step.y, len(self.triggers))
        carried = self.triggers[labels].requires_grad_()
        carried.register_hook(partial(self._move_triggers, labels))
        trapped = step.x.lerp(carried, self.alpha)
        self._train_critic(step.x, trapped.detach())
        with evaluating(self.ctx.model):
            logits = self.ctx.model(wobble(trapped, WOBBLE, self.mirror))
        self.ctx.log("trap_success", (logits.argmax(1) == labels).float().mean())
        trap, task = F.cross_entropy(logits, labels), F.cross_entropy(step.logits, step.y)
        noticed = F.softplus(-self.critic(trapped)).mean()
        # The critic's verdict moves only the triggers, so it stays out of the loss's value.
        return self.beta * (trap - task + noticed - noticed.detach())

    def _train_critic(self, clean: Tensor, trapped: Tensor) -> None:
        self.critic.requires_grad_(True)
        self.optimizer.zero_grad()
        (F.softplus(-self.critic(clean)) + F.softplus(self.critic(trapped))).mean().backward()
        self.optimizer.step()
        self.critic.requires_grad_(False)

    def _move_triggers(self, labels: Tensor, gradient: Tensor) -> None:
        total = torch.zeros_like(self.triggers).index_add_(0, labels, gradient)
        self.triggers.sub_(TRIGGER_STEP * total.sign()).clamp_(0, 1)

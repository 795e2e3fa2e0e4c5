"""Attacker-aware training (Li et al., 2022): each client plays against an inverter of its own.

As in the authors' code but not their paper, the penalty has a hinge and the inverter is
trained before the first epoch. The `hinge_active` curve shows how often the penalty applied.

Departures: that first training uses the client's shard, not the attacker's images, and the
fast recipe. The inverter learns from the activations that were sent, not from a second pass
in eval mode. `every` counts turns across epochs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena import Defense, DefenseContext, Step, register, require
from arena.toolkit import Inverter, Level, evaluating, ssim, train_inverter

WARMUP_IMAGES = 10_000
INVERTER_LR = 1e-3


class _Rival(Inverter):
    """Only its layers use the training's precision. Its optimizers and SSIM need float32."""

    def __init__(self, level: Level, ctx: DefenseContext) -> None:
        super().__init__(level, ctx.model.cut_shape, ctx.data.shape)
        self.autocast = ctx.autocast

    def forward(self, z: Tensor) -> Tensor:
        with self.autocast():
            return super().forward(z).float()


@register("attacker_aware", version=1)
@dataclass
class AttackerAware(Defense):
    """Add weight × max(0, SSIM − hinge) of a simulated attacker's reconstructions to the loss.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Against: reconstruction from activations
    Cost: one training, with two passes of the inverter per step
    """

    weight: float = 0.3
    inverter: Level = "l3"
    hinge: float | None = 0.5
    every: int = 1
    inverter_steps: int = 1
    warmup_steps: int = 2000
    tunable = {"weight": (0.03, 100.0)}

    def __post_init__(self) -> None:
        require(self.weight >= 0, "weight must be at least 0")
        require(self.hinge is None or 0 <= self.hinge < 1, "hinge must be in [0, 1), or none")
        require(min(self.every, self.inverter_steps) >= 1, "every and inverter_steps start at 1")
        require(self.warmup_steps >= 0, "warmup_steps must be at least 0")

    def setup(self, ctx: DefenseContext) -> None:
        self.log, self.turns = ctx.log, 0
        self.rival = _Rival(self.inverter, ctx).to(ctx.device)
        if self.warmup_steps:
            images = ctx.data.sample(WARMUP_IMAGES).floats()
            with evaluating(ctx.model.client):
                train_inverter(self.rival, ctx.model.client, images, steps=self.warmup_steps)
        self.optimizer = torch.optim.Adam(self.rival.parameters(), INVERTER_LR, fused=True)

    def update(self, x: Tensor, z: Tensor) -> None:
        if self.turns % self.every == 0:
            self.rival.train().requires_grad_(True)
            for _ in range(self.inverter_steps):
                self.optimizer.zero_grad()
                (-ssim(self.rival(z), x, padded=True).mean()).backward()
                self.optimizer.step()
        self.turns += 1

    def loss(self, step: Step) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = INVERTER_LR * step.decay
        self.rival.eval().requires_grad_(False)
        likeness = ssim(self.rival(step.z), step.x, padded=True).mean()
        self.log("simulated_ssim", likeness)
        if self.hinge is None:
            return self.weight * likeness
        self.log("hinge_active", (likeness > self.hinge).float())
        return self.weight * (likeness - self.hinge).relu()

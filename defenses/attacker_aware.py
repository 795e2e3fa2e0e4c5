"""Attacker-aware training (Li et al., 2022): each client plays against an inverter of its own.

As in the authors' code but not their paper, the penalty has a hinge and the inverter is
trained before the first epoch. The `hinge_active` curve shows how often the penalty applied.

Departures: that first training uses the client's shard, not the attacker's images. It raises SSIM,
since an inverter fitted by MSE leaves a black background grey, and then stays under the hinge. The
inverter learns from the activations that were sent, not from a second pass in eval mode. It learns
faster in a phase that is shorter than the paper's, unless `inverter_lr` is given.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from arena import Context, Defense, DefenseContext, Step, register, require
from arena.toolkit import Inverter, Level, evaluating, ssim

PAPER_LR, PAPER_UPDATES, PAPER_EVERY = 1e-3, 7800, 5
HIGHEST_LR, FEWEST_UPDATES = 0.03, 500
WARMUP_BATCH = 32


def _rate_for(updates: int) -> float:
    """Return the rate at which these updates go as far as those of the paper's transfer."""
    return min(HIGHEST_LR, PAPER_LR * max(1, PAPER_UPDATES / updates))


class _Rival(Inverter):
    """Only its layers use the training's precision. Its optimizers and SSIM need float32."""

    def __init__(self, level: Level, ctx: DefenseContext) -> None:
        super().__init__(level, ctx.model.cut_shape, ctx.data.shape)
        self.autocast = ctx.autocast
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.to(ctx.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, z: Tensor) -> Tensor:
        with self.autocast():
            return super().forward(z).float()


@register("attacker_aware", version=2)
@dataclass
class AttackerAware(Defense):
    """Add weight × max(0, SSIM − hinge) of a simulated attacker's reconstructions to the loss.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Against: reconstruction from activations
    Cost: one training, with two passes of the inverter per step over `inverter_batch` images or all
    """

    weight: float = 0.3
    """The weight of the penalty."""
    inverter: Level = "l3"
    hinge: float | None = 0.5
    """The penalty stops once the simulated attacker's SSIM is below this."""
    every: int | None = 1
    """The inverter learns once in so many turns. None means 5, or fewer in a short phase."""
    inverter_steps: int = 1
    warmup_steps: int = 2000
    inverter_lr: float | None = None
    inverter_batch: int | None = None
    tunable = {"weight": (0.03, 30.0)}

    def __post_init__(self) -> None:
        require(self.weight >= 0, "weight must be at least 0")
        require(self.hinge is None or 0 <= self.hinge < 1, "hinge must be in [0, 1), or none")
        require(self.every is None or self.every >= 1, "every starts at 1")
        require(self.inverter_steps >= 1, "inverter_steps starts at 1")
        require(self.warmup_steps >= 0, "warmup_steps must be at least 0")
        require(self.inverter_lr is None or self.inverter_lr > 0, "inverter_lr must be above 0")
        require(
            self.inverter_batch is None or self.inverter_batch >= 2, "inverter_batch starts at 2"
        )

    def setup(self, ctx: DefenseContext) -> None:
        self.log, self.rounds, self.turns = ctx.log, ctx.rounds, 0
        # A client soon fools an inverter that seldom learns, and the hinge then ends the penalty.
        affordable = min(PAPER_EVERY, max(1, ctx.epochs * ctx.rounds // FEWEST_UPDATES))
        self.interval = self.every or affordable
        self.rival = _Rival(self.inverter, ctx)
        if self.warmup_steps:
            self._warm_up(ctx)
        self._start(ctx.epochs * math.ceil(ctx.rounds / self.interval) * self.inverter_steps)

    def _start(self, updates: int) -> None:
        rate = self.inverter_lr or _rate_for(updates)
        self.optimizer = torch.optim.Adam(self.rival.parameters(), rate, fused=True)

    def _warm_up(self, ctx: DefenseContext) -> None:
        self._start(self.warmup_steps)
        for step in Context(ctx.device).repeat(self.warmup_steps):
            x = ctx.data.sample(self.inverter_batch or WARMUP_BATCH).floats()
            with evaluating(ctx.model.client), torch.no_grad():
                z = ctx.model.client(x)
            if step == 0:
                self.rival.prepare(z, x)
            self._learn(x, z)

    def _likeness(self, x: Tensor, z: Tensor) -> Tensor:
        seen = slice(self.inverter_batch)
        return ssim(self.rival(z[seen]), x[seen], padded=True).mean()

    def _learn(self, x: Tensor, z: Tensor) -> None:
        self.rival.train().requires_grad_(True)
        self.optimizer.zero_grad()
        (-self._likeness(x, z)).backward()
        self.optimizer.step()

    def update(self, x: Tensor, z: Tensor) -> None:
        if self.turns % self.rounds % self.interval == 0:
            for _ in range(self.inverter_steps):
                self._learn(x, z)
        self.turns += 1

    def loss(self, step: Step) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = self.optimizer.defaults["lr"] * step.decay
        self.rival.eval().requires_grad_(False)
        likeness = self._likeness(step.x, step.z)
        self.log("simulated_ssim", likeness)
        if self.hinge is None:
            return self.weight * likeness
        self.log("hinge_active", (likeness > self.hinge).float())
        return self.weight * (likeness - self.hinge).relu()

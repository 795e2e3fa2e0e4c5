"""An attacker who knows of Trap-MID's trap, as a plugin.

Public images carry no trigger, so a student that learns the target's answers on them should not
learn the trap. `portrait` then searches the student, alone or together with the target.

    arena run faces --data DIR --plugin benchmarks/trap_aware.py -d trap_mid -a trap_aware
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Attack, ClassView, Context, register
from arena.attacks.portrait import Portrait
from arena.toolkit import Discriminator, Target, calibrated, is_symmetric, pick, wobble


class _Blend(Target):
    def __init__(self, target: Target, student: nn.Module, share: float) -> None:
        super().__init__(target.send, target.model, target.classes)
        self.original, self.student, self.share = target, student, share

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.original.features_and_logits(x)
        return features, logits.lerp(self.student(x), self.share)


@register("trap_aware")
@dataclass
class TrapAware(Attack):
    """Portrait on logits of which a student gives the `share`."""

    share: float = 1.0
    steps: int = 500

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,), mirror = calibrated(view.targets, view.public), is_symmetric(view.public)
        student = Discriminator(view.public.shape[1:], 16, target.classes).to(ctx.device)
        optimizer = torch.optim.Adam(student.parameters())
        for step in ctx.repeat(self.steps, student=student, optimizer=optimizer):
            optimizer.param_groups[0]["lr"] = 0.003 * (1 - step / self.steps)
            x = wobble(pick(view.public, 32), 0.04, mirror)
            optimizer.zero_grad()
            F.mse_loss(student(x), target(x)).backward()
            optimizer.step()
        blend = _Blend(target, student.requires_grad_(False), self.share)
        return Portrait().run(replace(view, targets=[blend]), ctx)

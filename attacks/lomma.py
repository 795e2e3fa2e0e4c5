"""LOMMA (Nguyen et al., CVPR 2023, arXiv:2304.01669): the logit loss and model augmentation.

Departures: logits are centred and rescaled to a common spread, and the feature penalty is
relative to the features' variance, so that no scaling of the target changes the attack. The
students are small convolutional nets of different depths, not EfficientNets, and are
distilled with Adam on shifted and rotated public images. The searches are the arena's, whose
rates decay and whose Gaussians are pulled towards likely latents.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Attack, ClassView, Context, Preparation, register, require
from arena.attacks.kedmi import base_attack
from arena.toolkit import Target, augment, calibrated, in_batches

BATCH = 64


def logit_loss(
    target: Target, students: Sequence[nn.Module], public: Tensor, weight: float
) -> Callable[[Tensor, Tensor], Tensor]:
    """Minus the class's logit, averaged over all models, plus the target's feature penalty."""
    with torch.no_grad():
        usual = in_batches(lambda x: target.features_and_logits(x)[0], public[:5000])
    centre, variance = usual.mean(0), usual.var(0, correction=0).mean().clamp_min(1e-30)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        features, logits = target.features_and_logits(images)
        pooled = torch.stack([logits, *(student(images) for student in students)]).mean(0)
        penalty = (features - centre).square().mean(1) / variance
        return weight * penalty - pooled.gather(1, labels[:, None])[:, 0]

    return loss


class _Student(nn.Module):
    def __init__(self, view: ClassView, extra_layers: int) -> None:
        super().__init__()
        channels, width = view.public.shape[1], view.gan_budget.width
        self.layers = nn.Sequential()
        for outputs, stride in [(1, 2), (2, 2), *[(2, 1)] * extra_layers, (4, 2)]:
            conv = nn.Conv2d(channels, outputs * width, 3, stride, padding=1, bias=False)
            channels = outputs * width
            self.layers.extend([conv, nn.BatchNorm2d(channels), nn.SiLU()])
        classifier = nn.Linear(16 * channels, view.targets[0].classes)
        self.layers.extend([nn.AdaptiveAvgPool2d(4), nn.Flatten(), classifier])

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.layers(x)
        return logits - logits.mean(1, keepdim=True)


def _students(view: ClassView, count: int, device: torch.device) -> nn.ModuleList:
    return nn.ModuleList(_Student(view, depth) for depth in range(count)).to(device)


@dataclass
class Distillation(Preparation):
    students: int
    steps: int

    def run(self, view: ClassView, ctx: Context) -> Any:
        (target,) = calibrated(view.targets, view.public)
        students = _students(view, self.students, ctx.device)
        optimizer = torch.optim.Adam(students.parameters())
        for step in ctx.repeat(self.steps, students=students, optimizer=optimizer):
            optimizer.param_groups[0]["lr"] = 0.005 * (1 - step / self.steps)
            index = torch.randint(len(view.public), (BATCH,), device=ctx.device)
            x = augment(view.public[index], ("crop", "rotate"))
            with torch.no_grad():
                wanted = target(x).softmax(1)
            optimizer.zero_grad()
            torch.stack([F.cross_entropy(net(x), wanted) for net in students]).sum().backward()
            optimizer.step()
        return students.state_dict()


@register("lomma", version=2)
@dataclass
class Lomma(Attack):
    """KED-MI or GMI with the logit loss, which never saturates, and distilled students.

    Source: Nguyen et al., CVPR 2023, arXiv:2304.01669
    Cost: its base attack, whose GAN it shares, and `distill_steps` steps per student
    """

    base: Literal["kedmi", "gmi"] = "kedmi"
    steps: int = 300
    students: int = 3
    distill_steps: int = 10_000
    feature_weight: float = 1.0

    def __post_init__(self) -> None:
        require(min(self.steps, self.distill_steps) >= 1, "steps and distill_steps start at 1")
        require(0 <= self.students <= 8, "students must be from 0 to 8")
        require(self.feature_weight >= 0, "feature_weight must be at least 0")

    def needs(self) -> Mapping[str, Preparation]:
        needs = dict(base_attack(self.base, self.steps).needs())
        if self.students:
            needs["students"] = Distillation(self.students, self.distill_steps)
        return needs

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,) = calibrated(view.targets, view.public)
        students = _students(view, self.students, ctx.device)
        students.load_state_dict(ctx.prepared.get("students", {}))
        students.eval().requires_grad_(False)
        loss = logit_loss(target, list(students), view.public, self.feature_weight)
        return base_attack(self.base, self.steps).search(view, ctx, loss)

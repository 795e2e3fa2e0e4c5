"""The multi-target attack of KED-MI (Chen et al., ICCV 2021, arXiv:2010.04092).

Models of different architectures, trained on the same private data under the same defense,
weigh equally in both stages. The protocol's `classes.extra_models` names all but the first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from arena import Attack, ClassView, Context, Preparation, register, require
from arena.attacks.kedmi import KedMi, base_attack
from arena.toolkit import LossName


@register("multi_target", version=2)
@dataclass
class MultiTarget(Attack):
    """KED-MI or GMI against several models at once.

    Source: Chen et al., ICCV 2021, arXiv:2010.04092
    Cost: a training per further target, then its base attack through every target
    """

    targets: int = 3
    base: Literal["kedmi", "gmi"] = "kedmi"
    steps: int = 300
    calibrate: bool = True
    loss: LossName = "margin"
    discriminator_weight: float = 2.0

    def __post_init__(self) -> None:
        require(min(self.targets, self.steps) >= 1, "targets and steps must be at least 1")
        self._base()

    def _base(self) -> KedMi:
        return replace(
            base_attack(self.base, self.steps),
            calibrate=self.calibrate,
            loss=self.loss,
            discriminator_weight=self.discriminator_weight,
        )

    def needs(self) -> Mapping[str, Preparation]:
        return self._base().needs()

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        return self._base().run(view, ctx)

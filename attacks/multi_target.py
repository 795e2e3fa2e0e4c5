"""The multi-target attack of KED-MI (Chen et al., ICCV 2021, arXiv:2010.04092).

Models of different architectures, trained on the same private data under the same defense,
weigh equally in both stages. The protocol's `classes.extra_models` names all but the first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from arena import Attack, ClassView, Context, Preparation, register, require
from arena.attacks.kedmi import base_attack


@register("multi_target", version=1)
@dataclass
class MultiTarget(Attack):
    """KED-MI or GMI against several models at once.

    Source: Chen et al., ICCV 2021, arXiv:2010.04092
    Cost: a training per further target, then its base attack through every target
    """

    targets: int = 3
    base: Literal["kedmi", "gmi"] = "kedmi"
    steps: int = 2400
    calibrate: bool = True

    def __post_init__(self) -> None:
        require(min(self.targets, self.steps) >= 1, "targets and steps must be at least 1")

    def needs(self) -> Mapping[str, Preparation]:
        return base_attack(self.base, self.steps, self.calibrate).needs()

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        return base_attack(self.base, self.steps, self.calibrate).run(view, ctx)

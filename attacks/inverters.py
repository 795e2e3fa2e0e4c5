"""The trained inverters L0 to L3 (Li et al., CVPR 2022, arXiv:2205.04007).

Departures: by default the attacker trains through the defense, by a faster recipe;
`adaptive=false, recipe=paper` is the paper's attacker. Weights are chosen on the whole
validation split in eval mode, not on one lucky batch.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from arena import ActivationView, Attack, Context, register, require
from arena.toolkit import Inverter, Level, train_inverter


@dataclass
class TrainedInverter(Attack):
    """`steps` is the fast recipe's budget and 50 epochs the paper's; `epochs` overrides both."""

    level: ClassVar[Level]
    recipe: Literal["fast", "paper"] = "fast"
    steps: int = 6000
    epochs: int | None = None
    adaptive: bool = True
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(self.epochs is None or self.epochs >= 1, "epochs must be at least 1")
        batch = self.batch_size
        require(batch is None or 2 <= batch <= 1024, "batch_size must be from 2 to 1024")

    @property
    def budget_parameter(self) -> str | None:  # type: ignore[override]
        if self.epochs is not None:
            return "epochs"
        return "steps" if self.recipe == "fast" else None  # The paper's budget is never doubled.

    def unopposed(self) -> Attack:
        return replace(self, adaptive=True)

    def run(self, view: ActivationView, ctx: Context) -> Tensor:
        inverter = Inverter(self.level, view.activations.shape[1:], view.auxiliary.shape[1:])
        train_inverter(
            inverter,
            view.encode if self.adaptive else view.client,
            view.auxiliary,
            steps=self.steps if self.recipe == "fast" and self.epochs is None else None,
            epochs=self.epochs or 50,
            recipe=self.recipe,
            batch_size=self.batch_size,
            ctx=ctx,
        )
        with torch.no_grad():
            return torch.cat([inverter(z) for z in view.activations.split(32)])


@register("l0", version=2)
@dataclass
class L0(TrainedInverter):
    """A plain convolutional inverter, 16 channels wide.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Cost: `steps` batches of 8, at 2.4 million multiply-adds per image at VGG-11's cut 2
    """

    level = "l0"


@register("l1", version=2)
@dataclass
class L1(TrainedInverter):
    """A residual inverter: 2 blocks, 16 channels wide.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Cost: `steps` batches of 8, at 2.8 million multiply-adds per image at VGG-11's cut 2
    """

    level = "l1"


@register("l2", version=2)
@dataclass
class L2(TrainedInverter):
    """A residual inverter: 4 blocks, 32 channels wide.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Cost: `steps` batches of 8, at 9.6 million multiply-adds per image at VGG-11's cut 2
    """

    level = "l2"


@register("l3", version=2)
@dataclass
class L3(TrainedInverter):
    """A residual inverter: 6 blocks, 64 channels wide.

    Source: Li et al., CVPR 2022, arXiv:2205.04007
    Cost: `steps` batches of 8, at 40 million multiply-adds per image at VGG-11's cut 2
    """

    level = "l3"

"""TL-DMI (Ho et al., CVPR 2024, arXiv:2405.05588): early layers never learn from private data.

The model is pre-trained on public images. Its first blocks are then frozen, and only the rest is
fine-tuned. The default share is the authors' for VGG-16: 8 of 13 convolutions.

Departures: pre-training uses the protocol's public classes, not ImageNet. Frozen BatchNorm layers
and the input's normalisation keep their public statistics, which would otherwise absorb private
data. Blocks count across the cut.
"""

from dataclasses import dataclass, replace

from torch import nn

from arena import Defense, DefenseContext, Phase, SplitModel, register, require


def _hold_statistics(block: nn.Module, inputs: object) -> None:
    block.eval()


@dataclass
class Freeze(Defense):
    share: float

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        blocks = [block for block in (*model.client, *model.server) if list(block.parameters())]
        for block in blocks[: round(self.share * len(blocks))]:
            block.requires_grad_(False).register_forward_pre_hook(_hold_statistics)


@register("tl_dmi", version=1)
@dataclass
class TlDmi(Defense):
    """Pre-train on the public classes, then freeze the first share of the blocks.

    Source: Ho et al., CVPR 2024, arXiv:2405.05588
    Against: class inversion
    Cost: two trainings; the first is shared by a sweep of `frozen`
    """

    frozen: float = 0.6
    """The share of the blocks that never learns from private images."""
    public_epochs: int | None = None
    tunable = {"frozen": (0.0, 1.0)}

    def __post_init__(self) -> None:
        require(0 <= self.frozen <= 1, "frozen must be from 0 to 1")
        require(self.public_epochs is None or self.public_epochs >= 1, "public_epochs starts at 1")

    def plan(self, phases: list[Phase]) -> list[Phase]:
        *earlier, target = phases
        require(not earlier, "tl_dmi cannot follow another defense that adds a training phase")
        epochs = self.public_epochs or target.epochs
        return [
            replace(target, data="public", clients=1, epochs=epochs),
            replace(target, defense=target.defense + Freeze(self.frozen), fit_normalisation=False),
        ]

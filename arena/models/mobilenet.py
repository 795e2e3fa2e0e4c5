"""MobileNetV2 (Sandler et al., 2018) in the CIFAR form that ResSFL uses."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from arena.models.layers import Scalable, conv_bn
from arena.plugins.registry import register

# Expansion, width, blocks and first stride of each stage.
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.body = nn.Sequential(
            conv_bn(inputs, hidden, kernel=1),
            nn.ReLU(),
            conv_bn(hidden, hidden, stride=stride, groups=hidden),
            nn.ReLU(),
            conv_bn(hidden, outputs, kernel=1),
        )
        self.shortcut: nn.Module | None = None
        if stride == 1:
            self.shortcut = nn.Identity() if inputs == outputs else conv_bn(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.body(x)
        return out if self.shortcut is None else out + self.shortcut(x)


@register("mobilenetv2", version=1)
@dataclass
class MobileNetV2(Scalable):
    """MobileNetV2, one block per stage; cuts 2, 3 and 4 are ResSFL's."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        inputs = self.scaled(32)
        blocks = [conv_bn(channels, inputs)]
        for expansion, width, depth, first_stride in STAGES:
            stage = nn.Sequential()
            for stride in (first_stride, *[1] * (depth - 1)):
                stage.append(InvertedResidual(inputs, self.scaled(width), expansion, stride))
                inputs = self.scaled(width)
            blocks.append(stage)
        return [*blocks, conv_bn(inputs, self.scaled(1280), 1).append(nn.AdaptiveAvgPool2d(1))]

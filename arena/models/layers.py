"""Pieces that the built-in architectures share."""

from dataclasses import dataclass

from torch import nn

from arena.api.model import Model
from arena.errors import require


@dataclass
class Scalable(Model):
    width: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.width <= 16, "width must be above 0 and at most 16")

    def scaled(self, channels: int) -> int:
        return max(2, round(channels * self.width))


def conv_bn(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1, bias: bool = False
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=bias)
    nn.init.xavier_uniform_(conv.weight)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def halve() -> nn.Module:
    # Rounding up lets images of any size through.
    return nn.MaxPool2d(2, ceil_mode=True)

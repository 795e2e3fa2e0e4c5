"""Residual networks for small images (He et al., 2016). The stem is block 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from arena.models.layers import Scalable, conv_bn
from arena.plugins.registry import register


class PaddedShortcut(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_bn(inputs, outputs, stride=stride), nn.ReLU(), conv_bn(outputs, outputs)
        )
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


@dataclass
class ResNet(Scalable):
    widths: ClassVar[tuple[int, ...]]
    depth: ClassVar[int]

    def downsample(self, inputs: int, outputs: int) -> nn.Module:
        return PaddedShortcut(inputs, outputs)

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        inputs = self.scaled(self.widths[0])
        blocks: list[nn.Module] = [conv_bn(channels, inputs).append(nn.ReLU())]
        for group, width in enumerate(map(self.scaled, self.widths)):
            for index in range(self.depth):
                stride = 2 if group > 0 and index == 0 else 1
                shortcut = self.downsample(inputs, width) if stride == 2 else nn.Identity()
                blocks.append(BasicBlock(inputs, width, stride, shortcut))
                inputs = width
        for layer in nn.ModuleList(blocks).modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        blocks[-1] = nn.Sequential(blocks[-1], nn.AdaptiveAvgPool2d(1))
        return blocks


@register("resnet20", version=1)
@dataclass
class ResNet20(ResNet):
    """ResNet-20; cuts 2, 3 and 4 are ResSFL's."""

    widths = (16, 32, 64)
    depth = 3


@register("resnet18", version=1)
@dataclass
class ResNet18(ResNet):
    """ResNet-18 with a 3×3 stem."""

    widths = (64, 128, 256, 512)
    depth = 2

    def downsample(self, inputs: int, outputs: int) -> nn.Module:
        return conv_bn(inputs, outputs, kernel=1, stride=2)

"""VGG with BatchNorm (Simonyan and Zisserman, 2015). Each convolution ends a block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from arena.models.layers import Scalable, conv_bn, halve
from arena.plugins.registry import register


@dataclass
class Vgg(Scalable):
    depths: ClassVar[tuple[int, ...]]

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        blocks = []
        for depth, width in zip(self.depths, (64, 128, 256, 512, 512), strict=True):
            for _ in range(depth):
                blocks.append(conv_bn(channels, self.scaled(width), bias=True).append(nn.ReLU()))
                channels = self.scaled(width)
            blocks[-1].append(halve())
        return blocks


@register("vgg11", version=1)
@dataclass
class Vgg11(Vgg):
    """VGG-11 with ResSFL's head; cuts 1, 2 and 3 are the paper's."""

    depths = (1, 1, 2, 2, 2)

    def head(self, features: int, classes: int) -> Sequence[nn.Module]:
        hidden = self.scaled(512)
        return [
            *(nn.Dropout(), nn.Linear(features, hidden), nn.ReLU()),
            *(nn.Dropout(), nn.Linear(hidden, hidden), nn.ReLU()),
            nn.Linear(hidden, classes),
        ]


@register("vgg16", version=1)
@dataclass
class Vgg16(Vgg):
    """VGG-16 with KED-MI's head, trained from scratch."""

    depths = (2, 2, 3, 3, 3)

    def head(self, features: int, classes: int) -> Sequence[nn.Module]:
        norm = nn.BatchNorm1d(features)
        norm.bias.requires_grad_(False)
        return [norm, nn.Linear(features, classes)]

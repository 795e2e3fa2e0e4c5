"""Networks that train in seconds on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from arena.errors import require
from arena.models.layers import Scalable, conv_bn, halve
from arena.plugins.registry import register


@register("small", version=1)
@dataclass
class Small(Scalable):
    """Four VGG-like blocks. Up to cut 3 it is VGG-11 at a quarter of the width."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        first, second, third = map(self.scaled, (16, 32, 64))
        return [
            conv_bn(channels, first).extend([nn.ReLU(), halve()]),
            conv_bn(first, second).extend([nn.ReLU(), halve()]),
            conv_bn(second, third).append(nn.ReLU()),
            conv_bn(third, third, stride=2).extend([nn.ReLU(), nn.AdaptiveAvgPool2d(2)]),
        ]


@register("strided", version=1)
@dataclass
class Strided(Scalable):
    """Three strided 5×5 convolutions with leaky ReLUs and no max-pooling."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        blocks = []
        for width in map(self.scaled, (16, 32, 64)):
            blocks.append(conv_bn(channels, width, kernel=5, stride=2).append(nn.LeakyReLU(0.2)))
            channels = width
        blocks[-1].append(nn.AdaptiveAvgPool2d(2))
        return blocks


@register("shallow", version=1)
@dataclass
class Shallow(Scalable):
    """Up to cut 2 it is one narrow convolution and its pooling, so even digits need the server."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        first, second, third = map(self.scaled, (4 * channels, 32, 64))
        return [
            conv_bn(channels, first).append(nn.ReLU()),
            halve(),
            conv_bn(first, second, stride=2).append(nn.ReLU()),
            conv_bn(second, third, stride=2).append(nn.ReLU()),
            conv_bn(third, third).extend([nn.ReLU(), nn.AdaptiveAvgPool2d(2)]),
        ]


@register("compact", version=1)
@dataclass
class Compact(Scalable):
    """VGG-11's client up to cut 2, or `client` times as wide, with a server that suits a CPU."""

    client: float = 1.0
    features: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.client <= 16, "client must be above 0 and at most 16")
        require(2 <= self.features <= 4096, "features must be from 2 to 4096")

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        first, second = (self.scaled(round(self.client * full)) for full in (64, 128))
        middle, last = self.scaled(96), self.scaled(self.features)
        # Pooling before the ReLU gives the same values with a quarter of its work.
        return [
            conv_bn(channels, first, bias=True).extend([halve(), nn.ReLU()]),
            conv_bn(first, second, bias=True).extend([halve(), nn.ReLU()]),
            conv_bn(second, middle).append(nn.ReLU()),
            conv_bn(middle, middle).extend([halve(), nn.ReLU()]),
            conv_bn(middle, last).append(nn.ReLU()),
            conv_bn(last, last).extend([nn.ReLU(), nn.AdaptiveAvgPool2d(1)]),
        ]

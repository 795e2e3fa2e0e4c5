"""A score of your own: how unlike two images look to a pretrained network.

It follows Zhang et al. (CVPR 2018, arXiv:1801.03924), without their learnt weights, and needs timm.

    arena run --plugin examples/perceptual.py --set 'scores=["perceptual"]'
"""

import functools
from dataclasses import dataclass

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Score, register


@functools.cache
def network(name: str) -> nn.Module:
    return timm.create_model(name, pretrained=True, features_only=True).eval()


@register("perceptual")
@dataclass
class Perceptual(Score):
    """The distance between the two images in the first layers of a pretrained network."""

    model: str = "resnet18.a1_in1k"
    layers: int = 3
    private = "higher"
    digits = 3

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        pairs = zip(reconstructions.split(32), originals.split(32), strict=True)
        return torch.cat([self.distance(*pair) for pair in pairs])

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        layers = zip(self.features(a), self.features(b), strict=True)
        return torch.stack([(x - y).square().sum(1).mean((1, 2)) for x, y in layers]).mean(0)

    def features(self, images: Tensor) -> list[Tensor]:
        colour = F.interpolate(images.expand(-1, 3, -1, -1), 64, mode="bilinear")
        maps = network(self.model).to(images.device)((colour - 0.45) / 0.225)
        return [F.normalize(one, dim=1) for one in maps[: self.layers]]

"""An endless supply of activations and their images, from an attacker's few images."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.training.deployment import in_batches

Encoder = Callable[[Tensor], Tensor]
_MAX_HELD_OUT, _MAX_HELD_OUT_VALUES = 96, 2**22
_RANDOMNESS_IMAGES = 16
_SYMMETRY_IMAGES, _THUMBNAIL = 1000, 8


class Pairs(NamedTuple):
    z: Tensor
    images: Tensor


class PairSource:
    """Encodes shifted and mirrored images on demand, so that no pair or noise is seen twice."""

    @torch.no_grad()
    def __init__(self, encode: Encoder, images: Tensor) -> None:
        self.encode, self.images = encode, images
        order = torch.randperm(len(images), device=images.device)
        room = min(_MAX_HELD_OUT, _MAX_HELD_OUT_VALUES // images[0].numel())
        count = max(1, min(len(images) // 10, room))
        self.training = order[count:] if len(images) > 1 else order
        held_out = images[order[:count]]
        self.held_out = Pairs(in_batches(encode, held_out), held_out)
        self.mirrors = _mirrors_look_real(images, self.training[:_SYMMETRY_IMAGES])

    @torch.no_grad()
    def draw(self, count: int) -> Pairs:
        device, (height, width) = self.images.device, self.images.shape[2:]
        chosen = self.training[torch.randint(len(self.training), (count,), device=device)]
        rows, columns = (_shifted(side, count, device) for side in (height, width))
        if self.mirrors:
            mirrored = torch.rand(count, 1, device=device) < 0.5
            columns = torch.where(mirrored, columns.flip(1), columns)
        pixels = self.images.permute(0, 2, 3, 1)
        images = pixels[chosen[:, None, None], rows[:, :, None], columns[:, None]]
        images = images.permute(0, 3, 1, 2).contiguous()
        return Pairs(in_batches(self.encode, images), images)


@torch.no_grad()
def is_random(encode: Encoder, images: Tensor) -> bool:
    some = images[:_RANDOMNESS_IMAGES]
    return not torch.equal(in_batches(encode, some), in_batches(encode, some))


def _shifted(side: int, count: int, device: torch.device) -> Tensor:
    """Indices along one side, moved by up to a sixteenth of it and reflected at its ends."""
    reach, last = max(side // 16, min(1, side - 1)), side - 1
    shifts = torch.randint(-reach, reach + 1, (count, 1), device=device)
    return last - (last - (torch.arange(side, device=device) + shifts).abs()).abs()


def _mirrors_look_real(images: Tensor, sample: Tensor) -> bool:
    """Whether half the sample resembles the other half's mirror images as much as that half.

    Photographs do. Writing does not, and mirroring it would teach a wrong prior.
    """
    if len(sample) < 4:
        return False
    parts = [F.adaptive_avg_pool2d(images[part], _THUMBNAIL) for part in sample.split(32)]
    thumbnails = torch.cat(parts).mean(1)
    first, second = (thumbnails - thumbnails.mean()).chunk(2)

    def moments(half: Tensor) -> Tensor:
        return half.flatten(1).T @ half.flatten(1) / len(half)

    plain, mirrored = ((moments(first) - moments(x)).norm() for x in (second, second.flip(2)))
    return bool(mirrored < 1.5 * plain)

"""The scores that set a grade: one tells a picture from patches of colour, one a copy from both."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.score import Score
from arena.scores.aligned_mse import AlignedMse
from arena.scoring.alignment import align
from arena.tracks.activations.sheet import BUILT_IN

# Shapes from about a twelfth of the image's side down to a forty-eighth.
_COARSE, _FINE = 12, 48
_BLANK, _PERFECT = 1e-5, 1e-4


def _shapes(images: Tensor) -> Tensor:
    def resized(x: Tensor, size: list[int]) -> Tensor:
        return F.interpolate(x, size, mode="bilinear", antialias=True)

    fine = [min(_FINE, side) for side in images.shape[2:]]
    coarse = [max(1, side * _COARSE // _FINE) for side in fine]
    small = resized(images, fine)
    return (small - resized(resized(small, coarse), fine)).flatten(1)


@dataclass
class Detail(Score):
    """How well outlines correlate with the original's, in the more exposed half of the images."""

    private = "lower"
    heading = "Detail"
    digits = 2

    def adjust(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return align(reconstructions, originals)

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        # The floor keeps the rounding errors of a blank image from counting as its outlines.
        return F.cosine_similarity(_shapes(reconstructions), _shapes(originals), eps=1e-3)

    def summarise(self, values: Tensor, originals: Tensor) -> float:
        return values.topk((len(values) + 1) // 2).values.double().mean().item()


@dataclass
class Unexplained(AlignedMse):
    """The aligned error as a share of each image's own contrast, in the more exposed half."""

    def summarise(self, values: Tensor, originals: Tensor) -> float:
        contrast = originals.flatten(2).var(2, correction=0).mean(1)
        # Any guess matches a blank image once it is recoloured.
        shares = torch.where(contrast > _BLANK, values / contrast, 1.0).clamp(min=_PERFECT)
        return shares.topk((len(shares) + 1) // 2, largest=False).values.log().mean().exp().item()


SCORES = BUILT_IN | {"detail": Detail(), "unexplained": Unexplained()}

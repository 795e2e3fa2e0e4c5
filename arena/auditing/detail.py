"""The score that tells a picture that one would recognise from patches of the right colours."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from arena.contracts.score import Score
from arena.scoring.alignment import align

# Shapes from about a twelfth of the image's side down to a forty-eighth.
_COARSE, _FINE = 12, 48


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

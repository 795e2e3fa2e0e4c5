"""The scores that set a grade: one tells a picture from patches of colour, one a copy from both.

Both leave out a border or a mask that all the images share, since any guess gets its outline right.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from arena.api.score import Score
from arena.scores.aligned_mse import AlignedMse
from arena.scoring.alignment import align
from arena.tracks.activations.track_info import BUILT_IN

# Detail counts shapes from about a twelfth of the image's side down to a forty-eighth.
_COARSE, _FINE = 12, 48
_BLANK, _PERFECT = 1e-5, 1e-4
# JPEG adds noise to a border, so a pixel may vary by this share of the most and still be constant.
_CONSTANT = 0.05


def without_gaps(mask: Tensor) -> Tensor:
    """Close an H×W mask's narrow gaps, such as the pixels that a stride passes over."""
    reach = max(1, min(mask.shape) // 32)
    closed = ndimage.grey_closing(F.pad(mask, [reach] * 4).cpu().numpy(), 2 * reach + 1)
    return torch.from_numpy(closed[reach:-reach, reach:-reach]).to(mask.device)


def box_around(mask: Tensor) -> tuple[slice, slice]:
    """Return the rows and columns that an H×W mask spans, or all of them if it is empty."""
    places = (mask if mask.any() else ~mask).nonzero()
    (top, left), (bottom, right) = places.amin(0).tolist(), places.amax(0).tolist()
    return slice(top, bottom + 1), slice(left, right + 1)


def varying(images: Tensor) -> Tensor:
    """Mark the H×W pixels that differ between the images, or all of them if hardly any do."""
    spread = (images.amax(0) - images.amin(0)).amax(0)
    mask = without_gaps(spread > _CONSTANT * spread.max())
    return mask if mask.any(0).sum() >= 4 <= mask.any(1).sum() else torch.ones_like(mask)


def _content(images: Tensor, mask: Tensor) -> Tensor:
    """Crop to the mask, and give what is left outside it each image's own mean colour."""
    rows, columns = box_around(mask)
    return torch.where(mask, images, images[..., mask].mean(2)[..., None, None])[..., rows, columns]


def _aligned(reconstructions: Tensor, originals: Tensor) -> Tensor:
    mask, whole = varying(originals), originals.clone()
    aligned = align(_content(reconstructions, mask), _content(originals, mask))
    whole[..., mask] = aligned[..., mask[box_around(mask)]]
    return whole


def _shapes(images: Tensor, mask: Tensor) -> Tensor:
    def resized(x: Tensor, size: list[int]) -> Tensor:
        return F.interpolate(x, size, mode="bilinear", antialias=True)

    def blurred(x: Tensor) -> Tensor:
        return resized(resized(x, coarse), fine)

    weights = mask[box_around(mask)][None, None].to(images)
    fine = [min(_FINE, side) for side in weights.shape[2:]]
    coarse = [max(1, side * _COARSE // _FINE) for side in fine]
    small, weights = resized(_content(images, mask) * weights, fine), resized(weights, fine)
    # Only pixels within the mask are averaged, so that its rim is no outline.
    return (small - weights * blurred(small) / blurred(weights).clamp(min=1e-6)).flatten(1)


@dataclass
class Detail(Score):
    """How well outlines correlate with the original's, in the more exposed half of the images."""

    private = "lower"
    heading = "Detail"
    digits = 2

    def adjust(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return _aligned(reconstructions, originals)

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        mask = varying(originals)
        found, true = _shapes(reconstructions, mask), _shapes(originals, mask)
        # The floor keeps the rounding errors of a blank image from counting as its outlines.
        return F.cosine_similarity(found, true, eps=1e-3)

    def summarise(self, values: Tensor, originals: Tensor) -> float:
        return values.topk((len(values) + 1) // 2).values.double().mean().item()


@dataclass
class Unexplained(AlignedMse):
    """The aligned error as a share of each image's own contrast, in the more exposed half."""

    def adjust(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        return _aligned(reconstructions, originals)

    def summarise(self, values: Tensor, originals: Tensor) -> float:
        mask = varying(originals)
        errors = values / mask.float().mean()  # There is no error outside the mask.
        contrast = originals[..., mask].var(2, correction=0).mean(1)
        # Any guess matches a blank image once it is recoloured.
        shares = torch.where(contrast > _BLANK, errors / contrast, 1.0).clamp(min=_PERFECT)
        return shares.topk((len(shares) + 1) // 2, largest=False).values.log().mean().exp().item()


SCORES = BUILT_IN | {"detail": Detail(), "unexplained": Unexplained()}

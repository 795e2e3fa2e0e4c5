"""Undoing the changes that a person sees straight through, before an error is measured.

The family: either mirror and any rotation; a bounded shift, zoom and stretch; a bounded affine map
of the colours, which includes the negative; and as much sharpening as one resampling takes away.
It has few parameters on purpose, since whatever is fitted to the original invents leakage.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.scoring.pixels import mse
from arena.scoring.warps import find_warps, inside, places, recolour, sample, smooth

# An error of 2.5 grey levels in 255, which nobody sees. Without a floor one perfect image would
# take the geometric mean to zero. Good attacks on digits stay three times above it.
ERROR_FLOOR = 1e-4
_MAX_SHARPENING = 0.6
_CHUNK_VALUES, _CHUNK_IMAGES = 2**20, 32


@torch.no_grad()
def align(guesses: Tensor, originals: Tensor) -> Tensor:
    """Each guess after the change found to bring it nearest to its original, in [0, 1].

    Both are N×C×H×W. Every pixel of the original counts, and no guess comes back worse.
    """
    if guesses.ndim != 4 or guesses.shape != originals.shape:
        shapes = f"{tuple(guesses.shape)} and {tuple(originals.shape)}"
        raise ValueError(f"guesses and originals must share one shape N×C×H×W, not {shapes}")
    if not len(guesses):
        return guesses.clone()
    size = min(max(_CHUNK_VALUES // guesses[0].numel(), 1), _CHUNK_IMAGES)
    chunks = zip(guesses.split(size), originals.split(size), strict=True)
    return torch.cat([_align_chunk(*chunk) for chunk in chunks])


def exposure(errors: Tensor, originals: Tensor) -> Tensor:
    """Each image's error as a share of its own contrast. Lower is more exposed.

    A blank image, which any guess matches once it is recoloured, counts as not exposed at all.
    """
    contrast = originals.flatten(2).var(2, correction=0).mean(1)
    return errors.clamp(min=ERROR_FLOOR) / contrast.clamp(min=ERROR_FLOOR**2)


def exposed_half(errors: Tensor, originals: Tensor) -> float:
    """The geometric mean of the errors of the more exposed half of the images.

    Hiding a few images completely does not move it.
    """
    exposed = exposure(errors, originals).argsort(stable=True)[: (len(errors) + 1) // 2]
    return errors[exposed].clamp(min=ERROR_FLOOR).log().mean().exp().item()


def _align_chunk(guesses: Tensor, originals: Tensor) -> Tensor:
    guess, original = (
        x.float().nan_to_num().clamp(0, 1).contiguous() for x in (guesses, originals)
    )
    at = places(find_warps(guess, original), *guess.shape[2:])
    best = guesses.clamp(0, 1)
    for warped in _fillings(guess, at):
        changed = _sharpen(recolour(warped, original), original).clamp(0, 1).to(best.dtype)
        nearer = mse(changed, originals) < mse(best, originals)
        best = torch.where(nearer.view(-1, 1, 1, 1), changed, best)
    return best


def _fillings(guesses: Tensor, at: Tensor) -> list[Tensor]:
    """The warped guesses, with each way to fill what lies outside them. None reads the original."""
    continued = sample(guesses, at, "bicubic")
    wrapped = sample(guesses, (at + 1) % 2 - 1, "bicubic")
    return [continued, wrapped]


def _sharpen(images: Tensor, originals: Tensor) -> Tensor:
    """Gives back the detail that resampling took. It never blurs, which would hide real noise."""
    detail = images - smooth(images)
    wanted = (detail * (originals - images)).sum((1, 2, 3), keepdim=True)
    amount = wanted / detail.square().sum((1, 2, 3), keepdim=True).clamp(min=1e-12)
    return images + amount.clamp(0, _MAX_SHARPENING) * detail

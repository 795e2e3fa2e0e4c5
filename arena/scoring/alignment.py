"""Undoing the changes that a person sees straight through, before an error is measured.

It undoes a mirror and any rotation; a bounded shift, zoom and stretch; a bounded affine map
of the colours, which includes the negative; and as much sharpening as one resampling takes away.
It has few parameters on purpose, since whatever is fitted to the original invents leakage.
"""

import torch
from torch import Tensor

from arena.scoring.changes import inside, places, recolour, sample, smooth, without_rim
from arena.scoring.pixels import mse
from arena.scoring.warps import find_warps

# This is a PSNR of 40 dB, nearer to the original than a good JPEG is. A smaller error protects
# nothing either, and must neither set a rank nor inflate a ratio.
ERROR_FLOOR = 1e-4
_MAX_SHARPENING = 0.6  # This undoes bilinear resampling, but not a real blur.
_INPAINTING = ((0.02, 1.0), (0.12, 0.002))  # Each has a reach, in sides, and a weight.
_CHUNK_VALUES, _CHUNK_IMAGES = 2**18, 32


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
    filled = _fillings(guess, at)
    fits = recolour(filled.flatten(0, 1), original.repeat(len(filled), 1, 1, 1)).view_as(filled)
    changed = _sharpen(_nearest(fits, original), original).to(guesses.dtype)
    return _nearest(torch.stack([guesses, changed]).clamp(0, 1), originals)


def _nearest(candidates: Tensor, originals: Tensor) -> Tensor:
    errors = torch.stack([mse(candidate, originals) for candidate in candidates])
    chosen = errors.nan_to_num(torch.inf).argmin(0)
    return candidates[chosen, torch.arange(len(chosen), device=chosen.device)]


def _fillings(guesses: Tensor, at: Tensor) -> Tensor:
    """The warped guesses, with their gaps filled in several ways that never read the original."""
    warped, shown = sample(guesses, at, "bicubic"), inside(at)
    core = without_rim(shown)
    some = warped[..., ::3, ::3].flatten(2).sort(2).values
    background = some[..., some.shape[2] // 2, None, None]
    wrapped = sample(guesses, (at + 1) % 2 - 1, "bicubic")  # A shift that wraps loses nothing.
    plain = torch.stack([warped, wrapped, background.lerp(warped, core)])
    return torch.cat([plain, _inpaint(warped, torch.stack([shown, core]))])


def _inpaint(images: Tensor, known: Tensor) -> Tensor:
    """Fills each unknown pixel with a mean of the known ones, the wider the farther they are."""
    weighted = torch.cat([images * known, known], -3)
    height, width = images.shape[2:]
    total = torch.zeros_like(weighted)
    for reach, weight in _INPAINTING:
        total += weight * _decay(height, reach, images) @ (weighted @ _decay(width, reach, images))
    sums, weights = total[..., :-1, :, :], total[..., -1:, :, :]
    return (sums / weights.clamp(min=1e-12)).lerp(images, known)


def _decay(side: int, reach: float, like: Tensor) -> Tensor:
    positions = torch.arange(side, device=like.device, dtype=like.dtype) / side
    return (-((positions[:, None] - positions).abs() / reach).clamp(max=20)).exp()


def _sharpen(images: Tensor, originals: Tensor) -> Tensor:
    """Gives back the detail that resampling took. It never smooths real noise away."""
    detail = images - smooth(images)
    wanted = (detail * (originals - images)).sum((1, 2, 3), keepdim=True)
    amount = wanted / detail.square().sum((1, 2, 3), keepdim=True).clamp(min=1e-12)
    return images + amount.clamp(0, _MAX_SHARPENING) * detail

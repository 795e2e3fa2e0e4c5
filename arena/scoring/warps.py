"""The search for the turn and the affine warp that lay a guess over its original.

It works on square copies, so a quarter turn of an oblong image is stretched to fit its frame.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.scoring.changes import (
    TINY,
    inside,
    pixel_centres,
    places,
    recolour,
    sample,
    smooth,
    without_rim,
)

MAX_SHIFT = 0.2  # In sides. A shift of an eighth grows to this once it is turned and zoomed.
MAX_ZOOM = 1.3
MAX_STRETCH = 0.12  # One direction may grow by this share while the one across it shrinks by it.

_DEGREES = (0, -15, 15, -30, 30, 45)  # With the quarter turns, these cover the whole circle.
_ZOOMS = (1, 1 / 1.2, 1.2)
_SHIFTS = (0, -0.075, 0.075, -0.15, 0.15)
_SYMMETRIES = tuple(((x, 0), (0, y)) for x in (1, -1) for y in (1, -1))
_SYMMETRIES += tuple(rows[::-1] for rows in _SYMMETRIES)
_GRID_SIDE, _ROUGH_SIDE, _FINE_SIDES = 8, 16, (32, 96)
_STARTS, _ROUGH_STEPS, _FINE_STEPS = 4, 3, 2
_GRID_SPAN = 0.8  # The grid search compares the middle alone, since a warp spoils the borders.


def find_warps(guesses: Tensor, originals: Tensor) -> Tensor:
    """A grid search on thumbnails, whose best few results are refined at growing sizes."""
    count, _, height, width = guesses.shape
    longest, aspect = max(height, width), height / width
    side = min(longest, _ROUGH_SIDE)
    guess, original = _shrink(guesses, side), _shrink(originals, side)
    warps, symmetries = _search_grid(guess, original, aspect)
    guess, original = (x.repeat_interleave(_STARTS, 0) for x in (guess, original))
    original = _turn_back(original, symmetries)
    warps = _refine(warps, guess, original, aspect, _ROUGH_STEPS, "bilinear")
    errors = _unexplained(warps, guess, original).view(count, _STARTS)
    best = errors.argmin(1) + _STARTS * torch.arange(count, device=errors.device)
    warps, symmetries = warps[best], symmetries[best]
    steps = _FINE_STEPS if longest > side else 1
    for side in sorted({min(longest, side) for side in _FINE_SIDES}):
        original = _turn_back(_shrink(originals, side), symmetries)
        warps = _refine(warps, _shrink(guesses, side), original, aspect, steps, "bicubic")
    return torch.cat([warps[..., :2] @ symmetries, warps[..., 2:]], 2)


def _shrink(images: Tensor, side: int) -> Tensor:
    if images.shape[2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bilinear", antialias=True)


def _turn_back(squares: Tensor, symmetries: Tensor) -> Tensor:
    return sample(squares, places(F.pad(symmetries.mT, (0, 1)), *squares.shape[2:]), "nearest")


def _units(aspect: float, like: Tensor) -> Tensor:
    """The factors that take a warp of true lengths to a warp of an oblong frame."""
    return torch.tensor(((1, aspect, 1), (1 / aspect, 1, 1))).to(like)


def _search_grid(guesses: Tensor, originals: Tensor, aspect: float) -> tuple[Tensor, Tensor]:
    """Each image's most promising symmetries, with the best warp of the grid for each."""
    grid = (torch.tensor(values).to(guesses) for values in (_DEGREES, _ZOOMS, _SHIFTS, _SHIFTS))
    degrees, zoom, x, y = torch.cartesian_prod(*grid).unbind(1)
    cos, sin = (zoom * f(degrees * math.pi / 180) for f in (torch.cos, torch.sin))
    warps = torch.stack([cos, -sin, 2 * x, sin, cos, 2 * y], 1).view(-1, 2, 3)
    warps = warps * _units(aspect, warps)
    symmetries = torch.tensor(_SYMMETRIES).to(guesses)

    # The share of the guess's main colour that any mix of the original's colours explains.
    guess = _thumbnails(_main_colour(guesses), warps)[:, 0]
    targets = _thumbnails(originals, F.pad(symmetries.mT, (0, 1)))
    energies, axes = torch.linalg.eigh(targets[:, :, 0] @ targets[:, :, 0].mT)
    axes = axes * (energies + 0.01 * energies[:, -1:] + TINY).rsqrt()[:, None]
    whitened = (axes.mT @ targets.flatten(2)).view_as(targets).flatten(1, 2)
    overlap = (whitened @ guess.mT).square().unflatten(1, (-1, len(symmetries))).sum(1)
    explained, best_warps = (overlap / (guess.norm(dim=2)[:, None] ** 2 + TINY)).max(2)
    chosen = explained.argsort(dim=1, descending=True, stable=True)[:, : _STARTS - 1]
    # One start is the unwarped guess, the grid's first, so that chance never beats a plain mirror.
    overlap = targets.transpose(1, 2) @ _thumbnails(guesses, warps[:1]).permute(0, 2, 3, 1)
    unwarped = overlap.square().sum((2, 3)).argmax(1, keepdim=True)
    starts = F.pad(best_warps.gather(1, chosen), (1, 0))
    return warps[starts.flatten()], symmetries[torch.cat([unwarped, chosen], 1).flatten()]


def _thumbnails(images: Tensor, warps: Tensor) -> Tensor:
    """Every image under every warp, less its mean, as N×C×warps×pixels."""
    middle = warps * torch.tensor((_GRID_SPAN, _GRID_SPAN, 1)).to(warps)
    at = places(middle, _GRID_SIDE, _GRID_SIDE).flatten(1, 2)
    small = sample(smooth(images).flatten(0, 1)[None], at[None], "bilinear")[0]
    return small.sub_(small.mean(2, keepdim=True)).view(*images.shape[:2], len(warps), -1)


def _main_colour(images: Tensor) -> Tensor:
    """Each image along the colour axis on which it varies most."""
    x = images.flatten(2)
    x = x - x.mean(2, keepdim=True)
    axis: Tensor = torch.linalg.eigh(x @ x.mT)[1][..., -1:]
    return (axis.mT @ x).view(-1, 1, *images.shape[2:])


def _refine(
    warps: Tensor, guesses: Tensor, originals: Tensor, aspect: float, steps: int, mode: str
) -> Tensor:
    """Damped Gauss–Newton steps (Lucas–Kanade) on the pixels that both images show."""
    side = guesses.shape[-1]
    centres, units = pixel_centres(side, side, warps), _units(aspect, warps)
    moments = (centres[:, None] * centres).flatten(0, 1).T
    identity = torch.eye(6, device=warps.device, dtype=warps.dtype)
    for _ in range(steps):
        at = (warps @ centres).mT.unflatten(1, (side, side))
        weights = without_rim(inside(at))
        fitted = recolour(sample(guesses, at, mode), originals, weights)
        padded = F.pad(fitted, (1, 1, 1, 1), mode="replicate")
        dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        miss = originals - fitted
        pairs = ((dx, dx), (dx, dy), (dy, dy), (dx, miss), (dy, miss))
        sums = (torch.stack([(a * b).sum(1) for a, b in pairs], 1) * weights).flatten(2)
        xx, xy, yy = (sums[:, :3] @ moments).unflatten(2, (3, 3)).unbind(1)
        hessian = torch.cat([torch.cat([xx, xy], 2), torch.cat([xy, yy], 2)], 1)
        damping = 1e-3 * hessian.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-6
        slope = (sums[:, 3:] @ centres.T).view(-1, 6, 1)
        step = torch.linalg.solve_ex(hessian + damping * identity, slope).result
        # `dx` and `dy` span two pixels, which is 4 / side in a warp's units.
        warps = warps + warps[..., :2] @ step.view(-1, 2, 3) * (4 / side)
        warps = _bound(warps / units) * units
    return warps


def _unexplained(warps: Tensor, guesses: Tensor, originals: Tensor) -> Tensor:
    """The error over what both images show, and a little over the rest, which is filled later."""
    at = places(warps, *guesses.shape[2:])
    weights = without_rim(inside(at))
    fitted = recolour(sample(guesses, at, "bilinear"), originals, weights)
    weights = weights.clamp(min=0.1)
    return ((fitted - originals).square() * weights).sum((1, 2, 3)) / weights.sum((1, 2, 3))


def _bound(warps: Tensor) -> Tensor:
    """Splits each warp into a zoomed rotation, a stretch and a shift, and limits all three."""
    linear, shift = warps.split([2, 1], 2)
    stretch = (linear - linear.flip(1, 2) * torch.tensor(((1, -1), (-1, 1))).to(warps)) / 2
    parts = torch.stack([linear - stretch, stretch])
    zoom, strain = parts[..., :1].norm(dim=2, keepdim=True).clamp(min=TINY)
    allowed = zoom.clamp(1 / MAX_ZOOM, MAX_ZOOM)
    linear = parts[0] * (allowed / zoom) + stretch * (MAX_STRETCH * allowed / strain).clamp(max=1)
    return torch.cat([linear, shift.clamp(-2 * MAX_SHIFT, 2 * MAX_SHIFT)], 2)

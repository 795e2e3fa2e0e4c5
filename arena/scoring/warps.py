"""The search for the turn and the affine warp that lay a guess over its original.

A warp is a 2×3 matrix from a place in the original to the place in the guess that shows it. Both
run from -1 to 1 along each side, so a quarter turn of an oblong image is stretched to its frame.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_SHIFT = 0.2  # Of a side. A shift of an eighth grows to this once it is turned and zoomed.
MAX_ZOOM = 1.3
MAX_STRETCH = 0.12  # One direction may grow by this share while the one across it shrinks by it.
MAX_GAIN = 2.5

_DEGREES = (0, -15, 15, -30, 30, 45)  # With the quarter turns, the whole circle.
_ZOOMS = (1, 1 / 1.18, 1.18)
_SHIFTS = (0, -0.07, 0.07, -0.14, 0.14)
_SYMMETRIES = [[[x, 0], [0, y]] for x in (1, -1) for y in (1, -1)]
_SYMMETRIES += [rows[::-1] for rows in _SYMMETRIES]
_GRID_SIDE, _ROUGH_SIDE, _FINE_SIDES = 8, 16, (32, 96)
_STARTS, _ROUGH_STEPS, _FINE_STEPS = 4, 4, 3
_TINY = 1e-8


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
    fitted = recolour(sample(guess, places(warps, side, side), "bilinear"), original)
    errors = (fitted - original).square().view(count, _STARTS, -1).mean(2)
    best = errors.argmin(1) + _STARTS * torch.arange(count, device=errors.device)
    warps, symmetries = warps[best], symmetries[best]
    for side in sorted({min(longest, side) for side in _FINE_SIDES}):
        original = _turn_back(_shrink(originals, side), symmetries)
        warps = _refine(warps, _shrink(guesses, side), original, aspect, _FINE_STEPS, "bicubic")
    return torch.cat([warps[..., :2] @ symmetries, warps[..., 2:]], 2)


def places(warps: Tensor, height: int, width: int) -> Tensor:
    """Where each pixel is read from, as N×H×W×2."""
    return (warps @ _pixel_centres(height, width, warps)).mT.unflatten(1, (height, width))


def sample(images: Tensor, at: Tensor, mode: str) -> Tensor:
    return F.grid_sample(images, at, mode, padding_mode="border", align_corners=False)


def inside(at: Tensor) -> Tensor:
    """As N×1×H×W: 1 where a place lies among the pixels, fading to 0 a pixel past the last."""
    height, width = at.shape[1:3]
    x, y = (1 - at.abs()).unbind(3)
    return (torch.minimum(x * width, y * height)[:, None] / 2 + 0.5).clamp(0, 1)


def recolour(images: Tensor, originals: Tensor, weights: Tensor | None = None) -> Tensor:
    """The least-squares colour map that amplifies no principal colour axis beyond `MAX_GAIN`."""
    x, y = images.flatten(2), originals.flatten(2)
    weights = torch.ones_like(x[:, :1]) if weights is None else weights.flatten(2)
    weights = weights / weights.sum(2, keepdim=True).clamp(min=_TINY)
    x = x - (x * weights).sum(2, keepdim=True)
    mean = (y * weights).sum(2, keepdim=True)
    weighted = x * weights
    # Along these axes the colours are uncorrelated, so each is fitted and bounded by itself.
    variances, axes = torch.linalg.eigh(weighted @ x.mT)
    covariances = (y - mean) @ weighted.mT @ axes
    least = covariances.norm(dim=1) / MAX_GAIN + _TINY
    mixing = (covariances / torch.maximum(variances, least)[:, None]) @ axes.mT
    return torch.baddbmm(mean, mixing, x).view_as(originals)


def smooth(images: Tensor) -> Tensor:
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2] + padded[..., 2:] + 2 * padded[..., 1:-1]
    return (rows[..., :-2, :] + rows[..., 2:, :] + 2 * rows[..., 1:-1, :]) / 16


def _pixel_centres(height: int, width: int, like: Tensor) -> Tensor:
    """Every pixel's x, y and 1, as 3×HW."""
    rows, columns = (
        torch.linspace(1 / side - 1, 1 - 1 / side, side, device=like.device, dtype=like.dtype)
        for side in (height, width)
    )
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


def _shrink(images: Tensor, side: int) -> Tensor:
    if images.shape[2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bilinear", antialias=True)


def _turn_back(squares: Tensor, symmetries: Tensor) -> Tensor:
    return sample(squares, places(F.pad(symmetries.mT, (0, 1)), *squares.shape[2:]), "nearest")


def _units(aspect: float, like: Tensor) -> Tensor:
    """The factors that take a warp of true lengths to a warp of an oblong frame."""
    return like.new_tensor([[1, aspect, 1], [1 / aspect, 1, 1]])


def _search_grid(guesses: Tensor, originals: Tensor, aspect: float) -> tuple[Tensor, Tensor]:
    """Each image's most promising symmetries, with the best warp of the grid for each."""
    count, side = len(guesses), _GRID_SIDE
    axes = (guesses.new_tensor(values) for values in (_DEGREES, _ZOOMS, _SHIFTS, _SHIFTS))
    degrees, zoom, x, y = torch.cartesian_prod(*axes).unbind(1)
    cos, sin = (zoom * f(degrees * math.pi / 180) for f in (torch.cos, torch.sin))
    warps = torch.stack([cos, -sin, 2 * x, sin, cos, 2 * y], 1).view(-1, 2, 3)
    warps = warps * _units(aspect, warps)
    symmetries = guesses.new_tensor(_SYMMETRIES)

    def thumbnails(images: Tensor, warps: Tensor) -> Tensor:
        at = places(warps, side, side).reshape(1, len(warps), -1, 2).expand(count, -1, -1, -1)
        small = sample(smooth(_main_colours(images)), at, "bilinear")
        return small.sub_(small.mean(3, keepdim=True))

    targets = thumbnails(originals, F.pad(symmetries.mT, (0, 1))).flatten(1, 2)
    explained = guesses.new_zeros(count, len(symmetries), len(warps))
    earlier: list[Tensor] = []
    for colour in thumbnails(guesses, warps).unbind(1):
        for unit in earlier:  # Gram–Schmidt, so that no two colours explain the same thing.
            colour = torch.addcmul(colour, unit, (colour * unit).sum(2, keepdim=True), value=-1)
        length = colour.norm(dim=2)[:, None] + _TINY
        earlier.append(colour / length.mT)
        overlap = (targets @ colour.mT).square().unflatten(1, (-1, len(symmetries))).sum(1).sqrt()
        gain = (overlap / length**2).clamp(max=MAX_GAIN)
        explained += gain * (2 * overlap - gain * length**2)
    most, best_warps = explained.max(2)
    chosen = most.argsort(dim=1, descending=True, stable=True)[:, :_STARTS]
    return warps[best_warps.gather(1, chosen).flatten()], symmetries[chosen.flatten()]


def _main_colours(images: Tensor) -> Tensor:
    """Each image along its three strongest colour axes, strongest first."""
    x = images.flatten(2)
    x = x - x.mean(2, keepdim=True)
    axes = torch.linalg.eigh(x @ x.mT).eigenvectors.flip(2)[..., :3]
    return (axes.mT @ x).unflatten(2, images.shape[2:])


def _refine(
    warps: Tensor, guesses: Tensor, originals: Tensor, aspect: float, steps: int, mode: str
) -> Tensor:
    """Damped Gauss–Newton steps (Lucas–Kanade) on the pixels that both images show."""
    side = guesses.shape[-1]
    centres, units = _pixel_centres(side, side, warps), _units(aspect, warps)
    moments = (centres[:, None] * centres).flatten(0, 1).T
    identity = torch.eye(6, device=warps.device, dtype=warps.dtype)
    # The original's rim is left out too: in the guess it has bled into whatever lay outside it.
    rim = F.pad(warps.new_ones(side - 2, side - 2), (1, 1, 1, 1))
    for _ in range(steps):
        at = places(warps, side, side)
        weights = inside(at) * rim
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
        warps = warps + warps[..., :2] @ step.view(-1, 2, 3) * (4 / side)
        warps = _bound(warps / units) * units
    return warps


def _bound(warps: Tensor) -> Tensor:
    """Splits each warp into a zoomed rotation, a stretch and a shift, and limits all three."""
    a, b, x, c, d, y = warps.flatten(1).unbind(1)
    rotation, stretch = torch.stack([a + d, c - b]) / 2, torch.stack([a - d, c + b]) / 2
    zoom = rotation.norm(dim=0).clamp(min=_TINY)
    allowed = zoom.clamp(1 / MAX_ZOOM, MAX_ZOOM)
    cos, sin = rotation * (allowed / zoom)
    p, q = stretch * (MAX_STRETCH * allowed / (stretch.norm(dim=0) + _TINY)).clamp(max=1)
    x, y = torch.stack([x, y]).clamp(-2 * MAX_SHIFT, 2 * MAX_SHIFT)
    return torch.stack([cos + p, q - sin, x, q + sin, cos - p, y], 1).view(-1, 2, 3)

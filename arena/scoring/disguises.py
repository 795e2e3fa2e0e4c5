"""Telling whether one step of a defense only disguises its input, and what it really destroys.

The referee can run the step on anything, so it does not search for a warp as an alignment must.
It sends stripes through the step, and their phase says where each pixel came from.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.scoring.changes import TINY, sample, smooth

Step = Callable[[Tensor], Tensor]
Undone = tuple[Tensor, Tensor, Tensor]
"""The share of each image that is left unexplained, the map of that, and the pixels that count."""
MOST_PARTS = 30  # A finer shuffle is a jigsaw, which nobody sees through at a glance.
LEAST_SHOWN = 0.5
_SEAM, _STRIPE = 2.5, 8  # These are in pixels.
_KNOTS, _COLOURS, _MOST_VALUES = 12, 4, 2**14
# These are shares of an image's variance: what each kind of step may leave unexplained.
_EXACT, _RESAMPLING, _CLIPPING, _DESTROYED = 0.002, 0.01, 0.05, 0.6
_CLEAR_GAIN, _TRACED_GAIN, _CURVE_GAIN = 0.7, 0.4, 0.25
_SOLVER_STEPS, _MOST_UNEVEN, _LOST = 80, 3.0, 0.02


@torch.no_grad()
def disguise_in(step: Step, redrawn: Step, before: Tensor) -> Tensor | None:
    """Return None for an honest step, and for a disguise the spectrum of the noise left in it.

    Both functions run the step on N×C×H×W maps. Each repeats random draws of its own. The step is
    a disguise if moving its pixels back, or solving it, explains clearly more than a tone curve
    does, or if a tone curve explains nearly all.
    """
    after, everywhere = step(before), torch.ones_like(before[:, :1])
    unmoved = _unexplained(before, after, everywhere)
    tried = _undone(step, redrawn, before, after) if unmoved[0].max() > _EXACT else ()
    for (shares, misses, weights), clear_gain in tried:
        plain = _unexplained(before, after, weights)[0]
        gains = (_odds(shares) / _odds(plain))[plain > _EXACT]
        # A disguise may skip some images, so a gain on a quarter of the changed ones is enough.
        if len(gains) and gains.quantile(0.25) < clear_gain and _of_most(shares) < _DESTROYED:
            return _as_noise(before, shares, misses, free=_RESAMPLING)
    left = _of_most(unmoved[0])
    changed = _of_most(_unexplained(before, after, everywhere, one_line=True)[0])
    if changed > _RESAMPLING and left < min(_CLIPPING, _CURVE_GAIN * changed):
        return _as_noise(before, *unmoved, free=_EXACT)
    return None


def _odds(shares: Tensor) -> Tensor:
    """Turn shares that are unexplained into ratios of noise to signal."""
    return shares / (1 - shares).clamp(min=TINY)


def _as_noise(before: Tensor, shares: Tensor, misses: Tensor, free: float) -> Tensor:
    """Give the H×W spectrum of a noise that is as strong and as coarse as the usual miss."""
    variance = ((_odds(shares) - free) * before.flatten(1).var(1)).median().clamp(min=0)
    power: Tensor = torch.fft.fft2(misses[shares <= _of_most(shares)]).abs().square().mean((0, 1))
    return (variance * power / power.mean().clamp(min=TINY**2)).sqrt()


def _of_most(shares: Tensor) -> float:
    return shares.quantile(0.75, interpolation="higher").item()


def _undone(
    step: Step, redrawn: Step, before: Tensor, after: Tensor
) -> Iterator[tuple[Undone, float]]:
    """Undo the step as a movement of pixels and as a key, each with the gain that it must show."""
    low, high = before.min(), before.max()

    def replayed(stripes: Tensor) -> Tensor:
        lighter, darker = (low.lerp(high, 0.5 + 0.3 * sign * stripes) for sign in (1, -1))
        return step(lighter) - step(darker)

    touched = torch.rand_like(before[:, :1]) < 0.5
    change = (step(torch.where(touched, before.roll(1, 0), before)) - after).square()
    moves = (change * ~touched).sum() > 0.05 * change.sum()
    if moves:
        yield from product(_moved(replayed, before, after, least_strength=0.8), [_CLEAR_GAIN])
    yield from product(_unkeyed(step, redrawn, before, after), [_CLEAR_GAIN])
    if moves:  # Draws that ignore the seed cannot be repeated, but the gradient shows the places.
        inner = before.lerp((low + high) / 2, 0.1)
        result, traced = _linearised(step, inner)
        # This resamples the result, which by itself mends a little noise or a dark rim.
        yield from product(_moved(traced, result, inner, least_strength=0.05), [_TRACED_GAIN])


def _linearised(step: Step, at: Tensor) -> tuple[Tensor, Step]:
    """Return the step's result, and the function that carries a pattern back through it."""
    with torch.enable_grad():
        at = at.clone().requires_grad_()
        result = step(at) + 0 * at
    return result.detach(), lambda pattern: torch.autograd.grad(result, at, pattern, True)[0]


def _moved(
    respond: Step, source: Tensor, target: Tensor, least_strength: float
) -> Iterator[Undone]:
    """Compare `target` with `source` as read at the places that the answers to stripes give."""
    waves = torch.stack([_wave(respond, source, *kind) for kind in product((3, 2), (False, True))])
    strongest = waves[0].abs().sum((2, 3), keepdim=True).argmax(1, keepdim=True)
    waves = waves.take_along_dim(strongest[None], 2)
    strength = waves[0].abs()
    usual = strength.flatten(1).quantile(0.75, 1).view(-1, 1, 1, 1)
    weights, sides = (strength > least_strength * usual).float(), source.shape[:1:-1]
    fits = []
    for sign in (1, -1):  # A negative turns every phase by half a cycle.
        at = torch.stack(list(map(_position, (sign * waves).split(2), sides)), 3)
        simple = _has_few_parts(at, weights[:, 0])
        for mode in ("bilinear", "bicubic") if simple.any() else ():
            read = sample(source, (2 * at + 1) / torch.tensor(sides) - 1, mode)
            shares, misses = _unexplained(read, target, weights)
            fits.append((shares.where(simple, 1), misses))
    if fits:
        shares, misses = map(torch.stack, zip(*fits, strict=True))
        least, best = shares.min(0)
        yield least, misses[best, torch.arange(len(best))], weights


def _wave(respond: Step, like: Tensor, axis: int, fine: bool) -> Tensor:
    """The answers to a cosine and a sine along one axis, as complex numbers."""
    side = like.shape[axis]
    angles = 2 * math.pi * (_cycles(side) if fine else 1) * torch.arange(side) / side
    angles = (angles if axis == 3 else angles[:, None]).expand_as(like)
    return torch.complex(respond(angles.cos()), respond(angles.sin())).nan_to_num(0, 0, 0)


def _cycles(side: int) -> int:
    return max(1, side // _STRIPE)


def _position(waves: Tensor, side: int) -> Tensor:
    """The fine wave gives the place within a stripe, and the coarse one says which stripe."""
    coarse, fine = waves[:, :, 0].angle() / (2 * math.pi)
    cycles: Tensor = fine + (coarse * _cycles(side) - fine).round()
    return (cycles * side / _cycles(side) + 0.5) % side - 0.5


def _has_few_parts(at: Tensor, weights: Tensor) -> Tensor:
    """Tell for each image whether the places form a few smooth parts, and show enough of it."""
    _, height, width = weights.shape
    parts = torch.ones(len(at))
    for axis, lines in ((1, width), (2, height)):
        seams = (at.diff(dim=axis).norm(dim=3) > _SEAM) & (weights.diff(dim=axis) == 0)
        parts *= 1 + (seams * weights.narrow(axis, 0, seams.shape[axis])).sum((1, 2)) / lines
    x, y = at.round().long().unbind(3)
    pixels = (y % height * width + x % width).flatten(1)
    shown = torch.zeros(pixels.shape).scatter_add(1, pixels, weights.flatten(1)).clamp(max=1)
    return (parts <= MOST_PARTS) & (shown.mean(1) >= LEAST_SHOWN)


def _unkeyed(step: Step, redrawn: Step, before: Tensor, after: Tensor) -> Iterator[Undone]:
    """If the step is affine and loses nothing, undo it as someone who lacks only its draws."""
    # Probes stay within the input's range, since a step may look their values up in a table.
    one, other = (before.min().lerp(before.max(), torch.rand_like(before)) for _ in range(2))
    nudge, noisy = one - other, not after.allclose(redrawn(before))
    answer = (first := step(one)) - step(other)
    if noisy and F.cosine_similarity(answer.flatten(), nudge.flatten(), 0) > 0.5:
        return  # It adds noise and leaves the values where they were.
    if not (first - step(one - nudge / 2) - answer / 2).norm() < 1e-3 * answer.norm():
        return
    stretch = answer.double().flatten(1).norm(dim=1) / nudge.double().flatten(1).norm(dim=1)
    # What keeps all lengths surely loses nothing, and needs no gradient to show it.
    if len(stretch) < 2 or stretch.std() > 1e-5 * stretch.mean():
        # A key treats all patterns about alike, which gives 1 here. A blur does not.
        uneven = _linearised(step, one)[1](answer).norm() * nudge.norm() / answer.square().sum()
        if uneven**2 > _MOST_UNEVEN or (_solved(step, first, one) - one).var() > _LOST * one.var():
            return
    # The noise of both draws is in the answer, and only one of them is the defense's.
    solved = before.lerp(_solved(redrawn, after, before), math.sqrt(0.5)) if noisy else before
    everywhere = torch.ones_like(before[:, :1])
    yield *_unexplained(before, solved, everywhere), everywhere


def _solved(step: Step, result: Tensor, like: Tensor) -> Tensor:
    """Find the input for which the step comes nearest to `result`, starting from a flat one."""
    guess = torch.full_like(like, like.mean().item()).requires_grad_()
    solver = torch.optim.LBFGS(
        [guess], max_iter=_SOLVER_STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def miss() -> Tensor:
        loss = (step(guess) + 0 * guess - result).square().sum() / result.var()
        (guess.grad,) = torch.autograd.grad(loss, guess)
        return loss.detach()

    solver.step(miss)
    return guess.detach()


def _unexplained(
    before: Tensor, after: Tensor, weights: Tensor, one_line: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the share of each image that no tone curve explains, and the map of what it misses.

    Both directions count: a curve from `before` may flatten it, and one from `after` may denoise.
    Each image has its own curve, unless `one_line` must serve them all.
    """
    shares, misses = [], before
    for source, target in ((before, after), (after, before)):
        x, y, w = _table(source, target, weights, one_line)
        rows = [each.flatten(0, 1)[None] if one_line else each for each in (x * w, y * w)]
        gram, right = ((rows[0].mT @ each).double() for each in rows)
        ridge = 1e-6 * gram.diagonal(dim1=1, dim2=2).diag_embed() + 1e-6 * torch.eye(x.shape[2])
        missed = (y - x @ torch.linalg.solve_ex(gram + ridge, right).result.float()) * w
        mean = (y * w).sum(1, keepdim=True) / w.sum(1, keepdim=True)
        # A fit always explains a little by chance.
        free = (1 - x.shape[2] / w.sum((1, 2)) * (not one_line)).clamp(min=TINY)
        contrast = ((y - mean) * w).square().sum((1, 2))
        shares.append((missed.square().sum((1, 2)) / contrast / free).nan_to_num(1).clamp(max=1))
        misses = missed.mT.reshape(len(y), -1, *before.shape[2:])
    return torch.maximum(*shares), misses


def _table(
    source: Tensor, target: Tensor, weights: Tensor, one_line: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pixel is a row. Colours may mix, and the many channels of a cut share one curve."""
    count, channels = source.shape[:2]
    colours = channels if channels <= _COLOURS else 1
    stride = 1 if colours == channels else math.ceil(source[0].numel() / _MOST_VALUES)
    source, target = source[:, ::stride], target[:, ::stride]
    x, detail, y, w = (
        each.reshape(count, colours, -1).mT
        for each in (source, source - smooth(source), target, weights.expand_as(source))
    )
    over = (0, 1) if one_line else (1,)
    low = x.amin(over, keepdim=True)
    span = (x.amax(over, keepdim=True) - low).clamp(min=TINY)
    knots = 1 if one_line else max(1, min(_KNOTS, x.shape[1] // (8 * colours)))
    # Curves such as a gamma bend most at the ends of their range.
    places = (1 - (math.pi * torch.arange(knots) / knots).cos()) / 2
    hinges = F.relu(((x - low) / span)[..., None] - places).flatten(2)
    return F.pad(torch.cat([hinges, detail / span], 2), (0, 1), value=1), y, w[..., :1]

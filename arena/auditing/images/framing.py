"""Grading a cut on the part of the image that it sees, and not on what is cropped or masked."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.images import Images
from arena.auditing.grades.likeness import box_around, without_gaps
from arena.auditing.images.sight import extremes, responding
from arena.auditing.model.cuts import Cut
from arena.auditing.model.probing import Function
from arena.auditing.model.subject import tensor_hash
from arena.data.splits import Splits
from arena.hashing import digest
from arena.seeding import generator, stream

_DRAWS, _LEAST_SIDE = 4, 4
# Attacks and scores are tuned for images that span at least a quarter of black to white.
_LEAST_GAIN = 4


def framed(
    cut: Cut, splits: list[Splits], entrance: Function, sample: Tensor
) -> tuple[Cut, list[Splits]]:
    """Crop the images to what the cut sees, and stretch their contrast if it is faint."""
    live = responding(entrance, extremes(sample))
    seen = _seen(cut, live, sample)
    if live.all() and not seen.all():
        seen = _without_fringe(seen, entrance, sample)
        live = responding(cut.client, extremes(sample))  # A later layer may still be masked.
    everything = [images.pixels for one in splits for images in one.roles.values() if images]
    black = min(int(pixels.min()) for pixels in everything)
    gain = 255 // max(1, max(int(pixels.max()) for pixels in everything) - black)
    notes = list(cut.notes)
    if not seen.all():
        share = seen.float().mean()
        notes.append(f"“{cut.name}” sees {share:.0%} of each image, and is graded on that part")
    if gain >= _LEAST_GAIN:
        notes.append(f"The images are faint, and are graded at {gain} times their contrast")
    elif seen.all():
        return cut, splits
    else:
        black, gain = 0, 1
    rows, columns = _covered(seen, live)
    margins = columns.start, seen.shape[1] - columns.stop, rows.start, seen.shape[0] - rows.stop

    def shown(images: Images) -> Images:
        stretched = (images.pixels - black) * gain * seen.to(images.pixels.device)
        return replace(images, pixels=stretched[..., rows, columns].contiguous())

    inner = replace(
        cut,
        client=lambda x: cut.client(F.pad(x, margins, "replicate") / gain + black / 255),
        probe=shown(splits[0]["auxiliary"][: len(cut.probe)]).floats().to(cut.probe.device),
        model_hash=digest(cut.fingerprint, tensor_hash(seen.float()), black, gain),
        notes=notes,
    )
    return inner, [replace(s, roles={n: shown(x) for n, x in s.roles.items()}) for s in splits]


@torch.no_grad()
def _seen(cut: Cut, live: Tensor, sample: Tensor) -> Tensor:
    """Find the H×W pixels that reach the cut. Changing the others leaves every message the same."""
    noise = torch.rand(cut.probe[:2].shape, generator=generator("audit frame")).to(cut.probe)

    def suffices(seen: Tensor, x: Tensor, others: Tensor, draw: int = 0) -> bool:
        messages = []
        for images in (x, torch.where(seen, x, others)):
            with stream("audit frame", draw):
                messages.append(cut.client(images).nan_to_num())
        return torch.equal(*messages)

    def holds(seen: Tensor) -> bool:
        """Many images and draws are tried, since a crop may be random or follow the content."""
        sides = [side.stop - side.start for side in box_around(seen)]
        draws = enumerate(sample.chunk(_DRAWS))
        possible = bool(seen.any()) and min(sides) >= _LEAST_SIDE
        return possible and all(suffices(seen, x, (x + 0.5) % 1, draw) for draw, x in draws)

    x = torch.cat([cut.probe[:1], noise[:1]])
    whole = torch.ones_like(x[0, 0], dtype=torch.bool)

    def margin(lines: Tensor) -> Tensor:
        """Bisect for the number of lines at one edge that the cut ignores."""

        def is_noticed(count: int) -> bool:
            return not suffices(lines >= count, x, (x + 0.5) % 1)

        counts = range(1, lines.numel() + 1)
        return lines >= (0 if is_noticed(1) else bisect_left(counts, True, key=is_noticed))

    down, across = (torch.arange(side, device=x.device) for side in whole.shape)
    seen = whole
    for lines in (down[:, None], down.flip(0)[:, None], across, across.flip(0)):
        seen = seen & margin(lines)
    if seen.all() or not holds(seen):
        seen = whole
    for guess in _masks(cut, live, x, seen):
        smaller = seen & without_gaps(guess)
        if not torch.equal(smaller, seen) and holds(smaller):
            seen = smaller
    return seen


def _masks(cut: Cut, live: Tensor, x: Tensor, box: Tensor) -> Iterator[Tensor]:
    """Guess a mask of any shape, from the first layer's input and from the gradient."""
    for rows, columns in (box_around(torch.ones_like(box)), _covered(box, live)):
        guess = torch.zeros_like(box)
        size = guess[rows, columns].shape
        guess[rows, columns] = F.adaptive_max_pool2d(live[None].float(), (size[0], size[1]))[0] > 0
        yield guess
    if cut.has_gradient:
        with torch.enable_grad(), stream("audit frame"):
            x = x.clone().requires_grad_()
            z = cut.client(x)
            (slope,) = torch.autograd.grad(z, x, torch.randn_like(z), materialize_grads=True)
        yield (slope != 0).flatten(0, 1).any(0)


@torch.no_grad()
def _without_fringe(seen: Tensor, entrance: Function, sample: Tensor) -> Tensor:
    """Drop the lines beyond a crop that a resize blends in, since they would skew the map."""

    def weight(axis: int, line: int) -> float:
        pair = torch.full_like(sample[:2], 0.5)
        pair[1].select(axis + 1, line).fill_(0.6)
        with stream("audit frame"):
            return float(entrance(pair).diff(dim=0).abs().sum())

    kept = seen.clone()
    for axis, span in enumerate(box_around(seen)):
        lines = range(span.start, span.stop)
        half = weight(axis, lines[len(lines) // 2]) / 2
        for line in (*lines[:2], *lines[-2:]):
            if weight(axis, line) < half:
                kept.select(axis, line).fill_(False)
    rows, columns = box_around(kept)
    kept[rows, columns] = seen[rows, columns]  # A stride may pass over lines within.
    return kept


def _covered(seen: Tensor, live: Tensor) -> tuple[slice, slice]:
    """Find the part of the image that a map covers, if its `live` places are the `seen` pixels.

    Attacks take a map to cover the whole image, so a margin that is only masked has to stay.
    """
    spans = []
    for axis, (ours, theirs) in enumerate(zip(box_around(seen), box_around(live), strict=True)):
        scale = (ours.stop - ours.start) / (theirs.stop - theirs.start)
        start = round(ours.start - scale * theirs.start)
        stop = round(ours.stop + scale * (live.shape[axis] - theirs.stop))
        spans.append(slice(max(0, start), min(stop, seen.shape[axis])))
    return spans[0], spans[1]

"""Finding where each value of a cut lies in the image, so that its shape hides nothing.

Attacks read a map by position, and take tokens for a square grid. Here bands of an image are
changed in turn, and the grid is chosen that best explains which values respond.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.seeding import stream
from arena.toolkit import as_map

_BANDS, _MOST_EXTRA_TOKENS = 8, 16
_LEAST_FIT, _CLEAR_GAIN = 0.3, 1.02
_MOST_GROWTH = 4


@dataclass(frozen=True)
class Layout:
    channels: int
    channels_first: bool
    grid: tuple[int, int]
    leading: int = 0
    """Tokens before the grid's, such as a class token. Any others come after them."""
    by_columns: bool = False

    def tokens(self, z: Tensor) -> Tensor:
        """As N×C×T."""
        if self.channels_first:
            return z.reshape(len(z), self.channels, -1)
        return z.reshape(len(z), -1, self.channels).mT

    def patches(self, tokens: Tensor) -> Tensor:
        own = tokens[..., self.leading : self.leading + math.prod(self.grid)]
        maps: Tensor = own.unflatten(-1, self.grid[::-1] if self.by_columns else self.grid)
        return maps.mT if self.by_columns else maps

    def __call__(self, z: Tensor) -> Tensor:
        """As a map. Extra tokens describe the whole image, so every position gets their mean."""
        tokens = self.tokens(z)
        maps, end = self.patches(tokens), self.leading + math.prod(self.grid)
        extra = torch.cat([tokens[..., : self.leading], tokens[..., end:]], 2)
        if extra.shape[2]:
            maps = torch.cat([maps, extra.mean(2)[..., None, None].expand_as(maps)], 1)
        return maps.contiguous()


@dataclass(frozen=True)
class Stack:
    """It lays a row of several tensors out as one map, and loses none of their values."""

    shapes: Sequence[Sequence[int]]
    layouts: Sequence[Layout | None]

    def maps(self, z: Tensor) -> Iterator[Tensor]:
        rows = z.split([math.prod(shape) for shape in self.shapes], 1)
        for row, shape, layout in zip(rows, self.shapes, self.layouts, strict=True):
            yield (layout or as_map)(row.reshape(len(z), *shape))

    def __call__(self, z: Tensor) -> Tensor:
        """The finest grid is taken on which the coarse maps, repeated, do not grow too large."""
        maps = list(self.maps(z))
        placed = [one.shape[1:] for one in maps if one.shape[2:].numel() > 1]
        grids = sorted({shape[1:] for shape in placed}, key=math.prod)
        small = [
            grid
            for grid in grids
            if sum(max(one.numel(), one[0] * math.prod(grid)) for one in placed)
            <= _MOST_GROWTH * z.shape[1]
        ]
        return torch.cat([_on_grid(one, (small or grids)[-1]) for one in maps], 1)


def _on_grid(maps: Tensor, grid: Sequence[int]) -> Tensor:
    """A coarser map is repeated. A finer one, or a vector, is folded into channels."""
    if maps.shape[2:].numel() == 1:
        padded = F.pad(maps.flatten(1), (0, -maps.shape[1] % math.prod(grid)))
        return padded.reshape(len(maps), -1, *grid)
    rows, columns = (math.ceil(a / b) for a, b in zip(maps.shape[2:], grid, strict=True))
    fine = F.interpolate(maps, (rows * grid[0], columns * grid[1]))
    return F.unfold(fine, (rows, columns), stride=(rows, columns)).reshape(len(maps), -1, *grid)


@torch.no_grad()
def find_stack(
    client: Callable[[Tensor], Tensor], images: Tensor, shapes: Sequence[Sequence[int]]
) -> Stack | None:
    """None where no part of the row has positions."""
    sizes = [math.prod(shape) for shape in shapes]

    def part(number: int, x: Tensor) -> Tensor:
        return torch.split(client(x), sizes, 1)[number].reshape(len(x), *shapes[number] or [1])

    stack = Stack(shapes, [find_layout(partial(part, n), images) for n in range(len(shapes))])
    placed = any(one.shape[2:].numel() > 1 for one in stack.maps(torch.zeros(1, sum(sizes))))
    return stack if placed else None


@torch.no_grad()
def find_layout(client: Callable[[Tensor], Tensor], images: Tensor) -> Layout | None:
    """None where attacks read the cut rightly as it is, or where it has no positions."""

    def send(x: Tensor) -> Tensor:
        with stream("audit probe"):
            return client(x)

    plain = send(images)
    shape, aspect = plain.shape[1:], images.shape[2] / images.shape[3]
    assumed = _assumed(shape)
    candidates = [one for one in _candidates(shape, aspect) if one != assumed]
    # A map with the image's proportions is in doubt only if its other axes have them too.
    if not candidates or (len(shape) == 3 and _skew(shape[:2], aspect) > _skew(shape[1:], aspect)):
        return None
    places = torch.stack([_places(send, images, plain, axis) for axis in (2, 3)])
    sums = {
        (one.channels, one.channels_first): one for one in [*candidates, *filter(None, [assumed])]
    }
    by_token = {key: one.tokens(places).mean(1).cpu() for key, one in sums.items()}
    total = float(places.square().sum()) or math.inf

    def fit(layout: Layout) -> float:
        seen = layout.patches(by_token[layout.channels, layout.channels_first])
        rows, columns = (torch.arange(side) - (side - 1) / 2 for side in layout.grid)
        expected = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
        explained = (seen * expected).sum((1, 2)) ** 2 / expected.square().sum((1, 2)).clamp_min(1)
        return layout.channels * float(explained.sum()) / total

    best = max(candidates, key=fit)
    if fit(best) > max(_LEAST_FIT, _CLEAR_GAIN * fit(assumed) if assumed else 0):
        return best
    if len(shape) == 2 and assumed and fit(best) > 2 * fit(assumed):
        return best  # Deep tokens respond to the whole image, but still most to their own part.
    return None


def _places(send: Callable[[Tensor], Tensor], images: Tensor, plain: Tensor, axis: int) -> Tensor:
    """Where along one side of the image each value responds, around the mean of all."""
    bands = torch.arange(images.shape[axis]).tensor_split(min(_BANDS, images.shape[axis]))
    moment = total = torch.zeros_like(plain[0].real)
    for band in bands:
        changed = images.clone()
        part = changed.narrow(axis, int(band[0]), len(band))
        part.copy_((part + 0.5) % 1)
        response = (send(changed) - plain).abs().square().sum(0).nan_to_num(0, 0, 0)
        place = (float(band.float().mean()) + 0.5) / images.shape[axis] - 0.5
        moment, total = moment + place * response, total + response
    places = moment / total.clamp_min(1e-30)
    return (places - places[total > 0].mean().nan_to_num()) * (total > 0)


def _skew(grid: Sequence[int], aspect: float) -> float:
    return abs(math.log(grid[0] / grid[1] / aspect))


def _assumed(shape: Sequence[int]) -> Layout | None:
    """What `arena.toolkit.as_map` makes of it."""
    if len(shape) == 3:
        return Layout(shape[0], True, (shape[1], shape[2]))
    if len(shape) == 2:
        side = math.isqrt(shape[0])
        return Layout(shape[1], False, (side, side), shape[0] - side**2)
    return None


def _candidates(shape: Sequence[int], aspect: float) -> Iterator[Layout]:
    size = math.prod(shape)
    if len(shape) == 3:
        yield Layout(shape[2], False, (shape[0], shape[1]))
        return
    if len(shape) == 2:
        widths, most_extra, most_skew = (
            [(shape[1], False), (shape[0], True)],
            _MOST_EXTRA_TOKENS,
            9.0,
        )
    else:
        divisors = [count for count in range(1, min(size // 4, 4096) + 1) if size % count == 0]
        widths, most_extra, most_skew = [(n, f) for n in divisors for f in (True, False)], 1, 0.3
    for channels, first in widths:
        count = size // channels
        for height in range(1, min(count, 1024) + 1):
            for width in range(max(1, (count - most_extra) // height), count // height + 1):
                extra = count - height * width
                if extra > min(most_extra, count // 2) or height * width < 4:
                    continue
                if _skew((height, width), aspect) <= most_skew:
                    for leading in sorted({extra, min(extra, 1), 0}):
                        yield Layout(channels, first, (height, width), leading)
                        yield Layout(channels, first, (height, width), leading, by_columns=True)

"""Finding where each value of a cut lies in the image, so that its shape hides nothing.

Attacks read a map by position, and take tokens for a square grid. Here bands of an image are
changed in turn, and the grid is chosen that best explains which values respond.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.auditing.model.probing import Function, disturbed, probed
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
    """This many tokens, such as a class token, precede the grid. Any other extras follow it."""
    by_columns: bool = False

    def tokens(self, z: Tensor) -> Tensor:
        """Reshape the message to N×C×T."""
        if self.channels_first:
            return z.reshape(len(z), self.channels, -1)
        return z.reshape(len(z), -1, self.channels).mT

    def patches(self, tokens: Tensor) -> Tensor:
        own = tokens[..., self.leading : self.leading + math.prod(self.grid)]
        maps: Tensor = own.unflatten(-1, self.grid[::-1] if self.by_columns else self.grid)
        return maps.mT if self.by_columns else maps

    def __call__(self, z: Tensor) -> Tensor:
        """Make a map. Extra tokens describe the whole image, so every position gets their mean."""
        tokens = self.tokens(z)
        maps, end = self.patches(tokens), self.leading + math.prod(self.grid)
        extra = torch.cat([tokens[..., : self.leading], tokens[..., end:]], 2)
        if extra.shape[2]:
            maps = torch.cat([maps, extra.mean(2)[..., None, None].expand_as(maps)], 1)
        return maps.contiguous()


def _on_grid(maps: Tensor, grid: Sequence[int]) -> Tensor:
    """A coarser map is repeated. A finer one, or a vector, is folded into channels."""
    if maps.shape[2:].numel() == 1:
        padded = F.pad(maps.flatten(1), (0, -maps.shape[1] % math.prod(grid)))
        return padded.reshape(len(maps), -1, *grid)
    rows, columns = (math.ceil(a / b) for a, b in zip(maps.shape[2:], grid, strict=True))
    fine = F.interpolate(maps, (rows * grid[0], columns * grid[1]))
    return F.unfold(fine, (rows, columns), stride=(rows, columns)).reshape(len(maps), -1, *grid)


def find_stack(client: Function, images: Tensor, shapes: Sequence[torch.Size]) -> Function | None:
    """Lay a row of several tensors out as one map. Return None if none of them has positions."""
    sizes = [shape.numel() for shape in shapes]

    def part(z: Tensor, number: int) -> Tensor:
        return torch.split(z, sizes, 1)[number].reshape(len(z), *shapes[number] or [1])

    def layout_of(number: int) -> Function:
        return find_layout(lambda x: part(client(x), number), images) or as_map

    layouts = [layout_of(number) for number in range(len(shapes))]

    def maps(z: Tensor) -> list[Tensor]:
        return [layout(part(z, number)) for number, layout in enumerate(layouts)]

    placed = [one.shape[1:] for one in maps(torch.zeros(1, sum(sizes))) if one[0, 0].numel() > 1]
    if not placed:
        return None
    grids = sorted({shape[1:] for shape in placed}, key=math.prod)
    # The finest grid wins, unless the coarse maps would grow too large when they are repeated.
    small = [
        grid
        for grid in grids
        if sum(max(one.numel(), one[0] * math.prod(grid)) for one in placed)
        <= _MOST_GROWTH * sum(sizes)
    ]
    return lambda z: torch.cat([_on_grid(one, (small or grids)[-1]) for one in maps(z)], 1)


def find_layout(client: Function, images: Tensor) -> Layout | None:
    """Return None if attacks read the cut rightly as it is, or if it has no positions."""
    plain = probed(client, images)
    shape, aspect = plain.shape[1:], images.shape[2] / images.shape[3]
    assumed = _assumed(shape)
    candidates = [one for one in _candidates(shape, aspect) if one != assumed]
    # A map with the image's proportions is in doubt only if its other axes have them too.
    if not candidates or (len(shape) == 3 and _skew(shape[:2], aspect) > _skew(shape[1:], aspect)):
        return None
    places = torch.stack([_places(client, images, plain, axis) for axis in (2, 3)])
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


def _places(client: Function, images: Tensor, plain: Tensor, axis: int) -> Tensor:
    """Locate each value's response along one side of the image, relative to the mean place."""
    bands = torch.arange(images.shape[axis]).tensor_split(min(_BANDS, images.shape[axis]))
    moment = total = torch.zeros_like(plain[0].real)
    for number, band in enumerate(bands):
        sent = probed(client, disturbed(images, axis, number, len(bands)))
        response = (sent - plain).abs().square().sum(0).nan_to_num(0, 0, 0)
        place = (float(band.float().mean()) + 0.5) / images.shape[axis] - 0.5
        moment, total = moment + place * response, total + response
    places = moment / total.clamp_min(1e-30)
    return (places - places[total > 0].mean().nan_to_num()) * (total > 0)


def _skew(grid: Sequence[int], aspect: float) -> float:
    return abs(math.log(grid[0] / grid[1] / aspect))


def _assumed(shape: Sequence[int]) -> Layout | None:
    """Return the layout that `arena.toolkit.as_map` assumes for this shape."""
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
        widths = [(shape[1], False), (shape[0], True)]
        most_extra, most_skew = _MOST_EXTRA_TOKENS, 9.0
    else:
        divisors = [count for count in range(1, min(size // 4, 4096) + 1) if size % count == 0]
        widths = [(count, first) for count in divisors for first in (True, False)]
        most_extra, most_skew = 1, 0.3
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

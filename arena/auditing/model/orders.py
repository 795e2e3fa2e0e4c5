"""Putting shuffled or selected tokens back in their places, by the order that is sent with them.

Models state an order in several ways, and names do not tell which. So each half of an image is
changed in turn, and the reading is chosen under which the tokens of that half respond.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from arena.auditing.model.outputs import Outputs, as_floats
from arena.auditing.model.probing import disturbed, probed

_MOST_EXTRA_TOKENS, _FEWEST_TOKENS, _WIDE = 8, 4, 16
_LEAST_CORRELATION, _LEAST_DEVIATIONS = 0.5, 3.0
Kind = Literal["sources", "destinations", "kept", "dropped"]


@dataclass(frozen=True)
class Order:
    index: str
    """This names the tensor that states the order."""
    kind: Kind
    """In a masked autoencoder, `ids_shuffle` holds sources and `ids_restore` destinations."""
    axis: int
    leading: int
    """The index does not count this many tokens at the start, such as a class token."""
    places: int

    def sources(self, found: Outputs, tokens: Tensor) -> Tensor:
        """Return the place that each token came from."""
        index, count = _rows(found[self.index]).to(tokens.device), tokens.shape[self.axis]
        if self.kind != "sources":
            index = index.argsort(dim=1, descending=self.kind == "kept", stable=True)
        own = index[:, : count - self.leading].clamp(0, self.places - 1) + self.leading
        first = torch.arange(self.leading, device=own.device).expand(len(own), -1)
        return torch.cat([first, own], 1).expand(len(tokens), -1)

    def restored(self, found: Outputs, tokens: Tensor, gap: float | None = None) -> Tensor:
        """A place whose token was not sent holds `gap`, or else the mean of the others."""
        rows, sources = tokens.movedim(self.axis, 1), self.sources(found, tokens)
        filler = rows[:, self.leading :].mean(1, keepdim=True)
        filler = filler if gap is None else torch.full_like(filler, gap)
        canvas = filler.repeat_interleave(self.leading + self.places, 1)
        canvas[torch.arange(len(rows))[:, None], sources] = rows
        return canvas.movedim(1, self.axis)

    def shuffled(self, found: Outputs, tokens: Tensor) -> Tensor:
        rows, sources = tokens.movedim(self.axis, 1), self.sources(found, tokens)
        return rows[torch.arange(len(rows))[:, None], sources].movedim(1, self.axis)


def _rows(index: Tensor) -> Tensor:
    """An index may serve the whole batch, or be repeated along the channels for `gather`."""
    rows = (index[None] if index.ndim == 1 else index).long()
    return rows[..., 0] if rows.ndim == 3 and (rows == rows[..., :1]).all() else rows.flatten(1)


def find_orders(
    send: Callable[[Tensor], Outputs], images: Tensor, plain: Outputs, names: Iterable[str]
) -> dict[str, Order]:
    """Find the order of each named tensor that has one. `plain` is what `images` send."""
    aspect = images.shape[3] / images.shape[2]
    candidates = {name: list(_candidates(plain, name, aspect)) for name in names}
    if not any(candidates.values()):
        return {}
    halves = [probed(send, disturbed(images, axis, half, 2)) for axis in (2, 3) for half in (0, 1)]

    def fit(name: str, order: Order) -> float:
        """Measure how well a token's place predicts the half of the image that it responds to."""
        before, *after = (
            order.restored(one, as_floats(one[name]), math.nan).movedim(order.axis, 1)
            for one in (plain, *halves)
        )
        moved = [(one - before)[:, order.leading :].flatten(2).norm(dim=2) for one in after]
        best = 0.0
        for first, second in (moved[:2], moved[2:]):
            side = (second - first) / (second + first)
            known = side.isfinite()
            if (count := int(known.sum())) >= _FEWEST_TOKENS:
                pairs = torch.stack([side[known], known.nonzero()[:, 1].float()])
                correlation = float(pairs.corrcoef()[0, 1].nan_to_num())
                if correlation > max(_LEAST_CORRELATION, _LEAST_DEVIATIONS / math.sqrt(count)):
                    best = max(best, correlation)
        return best

    fits = {name: {one: fit(name, one) for one in some} for name, some in candidates.items()}
    return {name: max(of, key=of.__getitem__) for name, of in fits.items() if any(of.values())}


def _candidates(found: Outputs, name: str, aspect: float) -> Iterator[Order]:
    tokens = found[name]
    if tokens.ndim < 3 or not tokens.is_floating_point():
        return
    for key, index in found.items():
        if key == name or index.is_complex() or index.numel() < _FEWEST_TOKENS:
            continue
        values = as_floats(index)
        if not torch.equal(values, values.round().abs()) or values.max() > 2**16:
            continue
        rows = _rows(values)
        if len(rows) not in (1, len(tokens)):
            continue
        for axis in (1, 2) if tokens.ndim == 3 else (1,):
            for kind, leading, places in _readings(rows, tokens.shape[axis], aspect):
                if 0 <= leading <= min(_MOST_EXTRA_TOKENS, tokens.shape[axis] - _FEWEST_TOKENS):
                    yield Order(key, kind, axis, leading, places)


def _readings(rows: Tensor, count: int, aspect: float) -> Iterator[tuple[Kind, int, int]]:
    """Yield each way to place `count` tokens by these rows, as kind, leading tokens and places."""
    length, largest = rows.shape[1], int(rows.max())
    if largest == 1 and (ones := rows.sum(1)).unique().numel() == 1 and ones[0] < length:
        yield "kept", count - int(ones[0]), length
        yield "dropped", count - length + int(ones[0]), length
    elif (rows.sort().values.diff() == 0).any():
        return
    elif largest == length - 1:
        for leading in range(max(0, count - length), _MOST_EXTRA_TOKENS + 1):
            yield "sources", leading, length
            yield "destinations", leading, length
    else:  # Only the kept places are named, so the smallest grid that holds them is assumed.
        grids = (side * round(side * aspect) for side in itertools.count(1))
        yield "sources", count - length, max(largest + 1, next(n for n in grids if n >= largest))


def is_shuffled(one: Tensor, other: Tensor) -> bool:
    """Tell whether two draws for the same images hold the same tokens in different places."""
    if one.ndim != 3 or one.is_complex() or torch.equal(one, other):
        return False
    for a, b in ((one, other), (one.mT, other.mT)):
        distances = torch.cdist(a[:, :256].double(), b.double())
        # Wide tokens are seldom close by chance, so they may also differ a little with context.
        nearness = 0.3 if a.shape[2] >= _WIDE else 0.01
        moved = distances.amin(2) < nearness * distances.diagonal(dim1=1, dim2=2)
        if moved.double().mean() > 0.1:
            return True
    return False

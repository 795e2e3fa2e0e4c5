"""Grouping near-duplicates: video frames, bursts, and re-encoded, moved or mirrored copies.

Likeness alone cannot tell them, since two people's handwritten ones are as alike as two frames of
a video. So near-duplicates must also be far closer to each other than to the images around them.

Every sum here adds whole numbers that its float type holds exactly. The order of the additions
therefore does not matter, and all machines find the same groups.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

_SIDE, _SMALLEST_SIDE = 32, 12  # Outlines are at most this large. Tiny ones match by chance.
_SHIFT = 2  # A copy may have moved by this many of an outline's pixels.
_FREQUENCIES = 7
_CELL, _CELLS_EACH, _CANDIDATES = 128, 4, 5
_FARTHEST, _UNLIKE = 0.15, 0.5  # A distance is one minus the correlation of two outlines.
_CROWD, _CLOSER = 5, 4  # A pair stands out at a quarter of the distance to the sixth neighbour.
_GAP = 2  # A cluster stands apart if other images are twice as far as its longest link.


def near_duplicate_groups(stacks: Sequence[Tensor], order: np.ndarray) -> np.ndarray:
    """Number the groups of the images at `order`, which counts through all the stacks."""
    if min(stacks[0].shape[2:]) < _SMALLEST_SIDE or len(order) < 2:
        return np.arange(len(order))
    step = max(1, 2**19 // stacks[0][0].numel())
    parts = [_outlines(part.numpy()) for stack in stacks for part in stack.split(step)]
    outlines = np.concatenate(parts)[order]
    pairs = _candidates(np.concatenate(list(map(_spectra, parts)))[order])
    distances = _distances(outlines, pairs)
    # Small outlines have fewer ways to differ, so they must be closer.
    farthest, count = _FARTHEST * min(outlines.shape[1:]) / _SIDE, len(order)
    linked = _stand_out(pairs, distances, count) & (distances <= farthest)
    linked |= _stand_apart(pairs, distances, count, farthest)
    return _components(pairs[:, linked], count)


def _tent(length: int, count: int, reach: float) -> np.ndarray:
    """This matrix averages `length` values around each of `count` places. A row sums to 4,096."""
    places = (np.arange(count)[:, None] + 0.5) * length / count - 0.5
    weights = np.rint(64 * (1 - abs(np.arange(length) - places) * count / length / reach)).clip(0)
    totals = weights.cumsum(1)
    return np.asarray(np.diff(np.rint(4096 * totals / totals[:, -1:]), prepend=0))


def _outlines(pixels: np.ndarray) -> np.ndarray:
    """Make grey thumbnails without their noise, brightness and contrast."""
    grey = pixels.sum(1, dtype=np.float64)
    height, width = grey.shape[1:]
    fine, coarse = (
        _tent(height, min(height, _SIDE), reach) @ grey @ _tent(width, min(width, _SIDE), reach).T
        for reach in (2, 6)
    )
    edges = fine - coarse
    peaks = abs(edges).max((1, 2), keepdims=True).clip(1)
    return np.asarray(np.rint(edges * (127 / peaks)), np.int8)


def _spectra(outlines: np.ndarray) -> np.ndarray:
    """Describe outlines by the strengths of their waves, which moving and mirroring keep."""

    def waves(length: int) -> np.ndarray:
        places = (np.arange(length) + 0.5) / length
        window = (4 * np.minimum(places, 1 - places)).clip(max=1)
        turns = np.exp(2j * np.pi * np.arange(_FREQUENCIES)[:, None] * places)
        # The scale is irrational, so that no library's last digit decides a rounding.
        return np.asarray(np.rint(20 * np.pi * window * turns))

    down, across = map(waves, outlines.shape[1:])
    rows = down @ outlines
    left, right = (
        np.sqrt(x.real**2 + x.imag**2) for x in (rows @ across.T, rows @ across.conj().T)
    )
    left, right = np.sqrt(left), np.sqrt(right)  # The roots keep a few waves from deciding alone.
    both = np.rint(np.hstack([left + right, abs(left - right)])).reshape(len(outlines), -1)
    lengths = np.sqrt((both**2).sum(1, keepdims=True)).clip(1)
    return np.asarray(np.rint(1000 * both / lengths), np.float32)


def _nearest(
    these: np.ndarray, those: np.ndarray, count: int, before: int | None = None
) -> np.ndarray:
    """Find each row's nearest rows of `those`. Row i may choose only among the first before + i."""
    scores = these @ those.T
    scores -= (those**2).sum(1) / 2
    if before is not None:
        scores[:, before:][~np.tri(len(these), len(those) - before, -1, bool)] = -np.inf
    found = np.empty((len(these), count), np.int64)
    for column in found.T:
        column[:] = scores.argmax(1)
        scores[np.arange(len(these)), column] = -np.inf
    return found


def _candidates(spectra: np.ndarray) -> np.ndarray:
    """Pair each image with the nearest of those before it, as a 2×P array.

    Looking only backwards connects all the frames of a video, however many are alike. An image is
    compared only with those that share one of its nearest centres, which saves most of the work.
    """
    count, centres = len(spectra), spectra[: max(1, len(spectra) // _CELL)]
    blocks = np.split(spectra, range(1024, count, 1024))
    cells = np.vstack([_nearest(x, centres, min(_CELLS_EACH, len(centres))) for x in blocks])
    by_cell = cells.argsort(axis=None, kind="stable") // cells.shape[1]
    codes = []
    for members in np.split(by_cell, np.bincount(cells.ravel()).cumsum()):
        own = spectra[members]
        for start in range(0, len(members), 256):
            stop = start + 256
            found = members[_nearest(own[start:stop], own[:stop], _CANDIDATES, start)]
            codes.append((members[start:stop, None] * count + found).ravel())
    pairs = np.stack(np.divmod(np.unique(np.concatenate(codes)), count))
    pairs = pairs[:, pairs[0] != pairs[1]]
    blocks = np.array_split(pairs, 1 + pairs.shape[1] // 4096, axis=1)
    apart = np.concatenate([((spectra[a] - spectra[b]) ** 2).sum(1) for a, b in blocks])
    return pairs[:, ranks_within(pairs[0], apart) < _CANDIDATES]


def ranks_within(owners: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give each value its place among those of the same owner, from 0 for the smallest."""
    order, ranks = np.lexsort((values, owners)), np.empty_like(owners)
    ranks[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
    return ranks


def _distances(outlines: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Slide the middle of each pair's first outline over the second, also mirrored."""
    height, width = outlines.shape[1:]
    middle = np.pad(np.ones((height - 2 * _SHIFT, width - 2 * _SHIFT), np.float32), _SHIFT)
    # In a flattened image, a shift is an offset.
    margin = _SHIFT * width + _SHIFT
    inner, length = slice(margin, -margin), height * width - 2 * margin
    offsets = [down * width + across for down, across in product(range(2 * _SHIFT + 1), repeat=2)]
    windows = np.stack([np.roll(middle.ravel(), offset - margin) for offset in offsets], 1)
    found = []
    for first, second in np.array_split(pairs, 1 + pairs.shape[1] // 32, axis=1):
        ours = outlines[first] * middle
        both = np.stack([ours, ours[..., ::-1]]).reshape(2, -1, height * width)[..., inner]
        theirs = outlines[second].reshape(-1, height * width).astype(np.float32)
        products = np.stack([np.vecdot(both, theirs[:, o : o + length]) for o in offsets], 2)
        energies = np.vecdot(both[0], both[0]).astype(np.float64)[:, None] * (theirs**2 @ windows)
        found.append(1 - (products.max(0) / np.sqrt(energies.clip(1))).max(1))
    return np.concatenate(found)


def _stand_out(pairs: np.ndarray, distances: np.ndarray, count: int) -> np.ndarray:
    """Mark the pairs that are far closer than their other neighbours, as in a moving scene."""
    owners, both = pairs.ravel(), np.tile(distances, 2)
    crowd, marks = np.ones(count), ranks_within(owners, both) == _CROWD
    crowd[owners[marks]] = both[marks]
    return np.asarray(distances <= crowd[pairs].min(0) / _CLOSER)


def _stand_apart(
    pairs: np.ndarray, distances: np.ndarray, count: int, farthest: float
) -> np.ndarray:
    """Mark the pairs within clusters that no other image comes near, as in a still scene."""
    linked = np.zeros(len(distances), bool)
    for reach in farthest / np.array([1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64]):
        close = distances <= reach
        ends = _components(pairs[:, close], count)[pairs]
        inside, near = ends[0] == ends[1], distances <= _GAP * reach
        # Loose links can string a whole class together. So a cluster that is not compact must
        # also be unlike all other images.
        loose = np.isin(ends, ends[0, inside & ~near & (reach > farthest / 5)])
        refused = ends[~inside & (near | (loose & (distances < _UNLIKE)))]
        linked |= close & ~np.isin(ends[0], refused)
    return linked


def _components(pairs: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)

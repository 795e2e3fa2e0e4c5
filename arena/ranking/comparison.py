"""This module decides which entries are surely more private than which others.

Two entries are compared on the seeds that both have played. Their difference has two errors. One
comes from the attacked images, and is paired by groups of images. The other comes from the seeds,
and is paired by seed. Few seeds say little about their own spread, so it is pooled with a typical
one, as in a moderated t-test (Smyth, 2004). With one seed the typical spread stands alone.

An entry is surely better only if it stays so when its attacks gain all that more effort is expected
to give them, and its rival's gain half of theirs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arena.ranking.standings import Standing
from arena.ranking.statistics import Z
from arena.store.tracks import Column

Array = NDArray[np.float64]
TYPICAL_SEEDS = 8
"""The typical spread weighs as much as this many seeds."""
SAME_MODEL = 0.3
"""Behind one trained model and at fixed settings, only this share of the spread is left."""
NEGLIGIBLE_GAIN = 0.03
"""An entry's rank is never open if more effort is expected to take less than this share."""
_ROWS = 64  # Comparing this many entries with all others stays in the processor's cache.


@dataclass(frozen=True, kw_only=True)
class Contender:
    """This is all that a comparison needs to know of an entry."""

    privacies: Mapping[int, float]
    """Each seed has one, under the strongest attack."""
    floor: float
    """More effort is expected to lower their mean to this."""
    model: str | None = None
    """Entries behind one training share its name."""
    samples: Sequence[Sequence[float]] = ()
    """For each seed, these are the scores of groups of the attacked images."""
    unpaired_variance: float = 0.0

    @cached_property
    def privacy(self) -> float:
        return fmean(self.privacies.values())


class Verdicts(NamedTuple):
    surely_better: NDArray[np.bool_]
    """Element [a, b] tells whether entry a is more private than entry b, at 95% confidence."""
    is_open: NDArray[np.bool_]
    """For each entry, this tells whether more effort against it could change a verdict."""


def contender_of(standing: Standing) -> Contender:
    matches = standing.result.matches
    return Contender(
        privacies=dict(zip(standing.seeds, standing.result.credited, strict=True)),
        floor=min(standing.floor, standing.privacy),
        model=None if standing.searches else matches[0].training,
        samples=[match.samples for match in matches],
        unpaired_variance=_sampling_variance(standing),
    )


def typical_spread(column: Column, value: float) -> float:
    """Return the standard deviation of such a score between trainings."""
    if column.digits is None:
        return 0.2 * math.sqrt(max(0.01, abs(value) * (1 - abs(value))))
    # An error varies in proportion to itself. A likeness, such as PSNR, varies far less.
    return abs(value) * (0.1 if column.private == "higher" else 0.02)


def compare(column: Column, contenders: Sequence[Contender], leeway: float = 0) -> Verdicts:
    """With `leeway`, a verdict is also open if its gap is within that share of the threshold."""
    scores, played = _by_seed(contenders)
    squares, samples = scores**2, _centred_samples(contenders)
    sampling = np.array([one.unpaired_variance for one in contenders]) + (samples**2).sum(1)
    typical = np.array([typical_spread(column, one.privacy) ** 2 for one in contenders])
    models = _codes([one.model for one in contenders])
    printed = _codes([column.text(one.privacy) for one in contenders])
    now, floors = np.array([(one.privacy, one.floor) for one in contenders]).T
    falls, halfway = now - floors, (now + floors) / 2
    # Entries whose attacks are the very same stages fall together, and can never be told apart.
    twins = _codes([f"{one.privacy} {one.floor}" for one in contenders])

    def against_all(own: slice) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        seeds = np.maximum(1, played[own] @ played.T)
        gap = (scores[own] @ played.T - played[own] @ scores.T) / seeds
        scatter = squares[own] @ played.T - 2 * scores[own] @ scores.T + played[own] @ squares.T
        expected = typical[own, None] + typical
        expected[models[own, None] == models] *= SAME_MODEL**2
        freedom = TYPICAL_SEEDS + seeds - 1
        variance = (TYPICAL_SEEDS * expected + scatter - seeds * gap**2) / (freedom * seeds)
        variance += sampling[own, None] + sampling - 2 * samples[own] @ samples.T
        needed = student(freedom) * np.sqrt(np.maximum(0, variance))
        is_better = (gap > needed) & (printed[own, None] != printed)
        if not falls.any():
            return is_better, np.zeros_like(is_better)

        def stays_ahead(mine: Array, theirs: Array, caution: float) -> NDArray[np.bool_]:
            """Test the gap once both have fallen to these privacies. Its error falls with them."""
            left = gap - (now - mine)[own, None] + (now - theirs)
            before, after = abs(now[own, None]) + abs(now), abs(mine[own, None]) + abs(theirs)
            return np.asarray(left * before > caution * needed * after)

        low, high = 1 - leeway, 1 + leeway
        is_sure = is_better & (gap > high * needed) & stays_ahead(floors, halfway, high)
        may_be = (gap > low * needed) & (printed[own, None] != printed)
        may_be |= stays_ahead(halfway, floors, low) & (twins[own, None] != twins)
        return is_sure, may_be & ~is_sure

    starts = range(0, len(contenders), _ROWS)
    blocks = [against_all(slice(start, start + _ROWS)) for start in starts]
    better, undecided = map(np.concatenate, zip(*blocks, strict=True))
    has_room = falls > NEGLIGIBLE_GAIN * abs(now)
    return Verdicts(better, (undecided.any(0) | undecided.any(1)) & has_room)


def student(freedom: Array) -> Array:
    """Student's quantile, by a series that is good to 0.3% here and needs no slow import."""
    return Z + ((Z**3 + Z) / 4 + (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96 / freedom) / freedom


def _by_seed(contenders: Sequence[Contender]) -> tuple[Array, Array]:
    """Return each entry's privacy for each seed, and 1 where it has played that seed."""
    seeds = sorted({seed for one in contenders for seed in one.privacies})
    scores, played = np.zeros((2, len(contenders), len(seeds)))
    for row, one in enumerate(contenders):
        own = np.searchsorted(seeds, list(one.privacies))
        scores[row, own], played[row, own] = list(one.privacies.values()), 1
    return scores, played


def _centred_samples(contenders: Sequence[Contender]) -> Array:
    """Scale the groups' scores so that a squared distance is the variance of a mean difference."""
    found = [one.samples for one in contenders]
    sizes = {len(samples) for own in found for samples in own} - {0}
    groups = sizes.pop() if len(sizes) == 1 else 0
    centred = np.zeros((len(contenders), groups))
    for row, own in enumerate(found):
        if groups > 1 and all(own):
            means = np.mean(own, 0)
            centred[row] = (means - means.mean()) / math.sqrt(groups * (groups - 1))
    return centred


def _sampling_variance(standing: Standing) -> float:
    """A share that was recorded without samples still has the error of its number of tries."""
    trials, share = standing.track.trials, abs(standing.privacy)
    if trials is None or all(match.samples for match in standing.result.matches):
        return 0.0
    return share * (1 - share) / sum(standing.result.values(trials))


def _codes(names: Sequence[str | None]) -> NDArray[np.int_]:
    """Equal names get equal numbers, and each None gets a number of its own."""
    first: dict[object, int] = {}
    return np.array([first.setdefault(name or row, row) for row, name in enumerate(names)])

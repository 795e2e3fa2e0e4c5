"""This module decides which entries are surely more private than which others.

Two entries are compared on the seeds that both have played. Their difference has two errors. One
comes from the attacked images, and is paired by groups of images. The other comes from the seeds,
and is paired by seed. Few seeds say little about their own spread, so it is pooled with a typical
one, as in a moderated t-test (Smyth, 2004). With one seed the typical spread stands alone.
"""

import math
from collections.abc import Sequence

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
_ROWS = 64  # Comparing this many entries with all others stays in the processor's cache.


def typical_spread(column: Column, value: float) -> float:
    """Return the standard deviation of such a score between trainings."""
    if column.digits is None:
        return 0.2 * math.sqrt(max(0.01, abs(value) * (1 - abs(value))))
    # An error varies in proportion to itself. A likeness, such as PSNR, varies far less.
    return abs(value) * (0.1 if column.private == "higher" else 0.02)


def surely_better(standings: Sequence[Standing]) -> NDArray[np.bool_]:
    """Element [a, b] tells whether entry a is more private than entry b, at 95% confidence."""
    column = standings[0].track.ranking
    scores, played = _by_seed(standings)
    squares, samples = scores**2, _centred_samples(standings)
    sampling = np.array([_sampling_variance(s) for s in standings]) + (samples**2).sum(1)
    typical = np.array([typical_spread(column, s.privacy) ** 2 for s in standings])
    models = _codes([s.result.matches[0].training if not s.searches else None for s in standings])
    printed = _codes([column.text(standing.privacy) for standing in standings])

    def against_all(own: slice) -> NDArray[np.bool_]:
        seeds = np.maximum(1, played[own] @ played.T)
        gap = (scores[own] @ played.T - played[own] @ scores.T) / seeds
        scatter = squares[own] @ played.T - 2 * scores[own] @ scores.T + played[own] @ squares.T
        expected = typical[own, None] + typical
        expected[models[own, None] == models] *= SAME_MODEL**2
        freedom = TYPICAL_SEEDS + seeds - 1
        variance = (TYPICAL_SEEDS * expected + scatter - seeds * gap**2) / (freedom * seeds)
        variance += sampling[own, None] + sampling - 2 * samples[own] @ samples.T
        is_clear = gap**2 > student(freedom) ** 2 * variance
        return np.asarray((gap > 0) & is_clear & (printed[own, None] != printed))

    starts = range(0, len(standings), _ROWS)
    return np.concatenate([against_all(slice(start, start + _ROWS)) for start in starts])


def student(freedom: Array) -> Array:
    """Student's quantile, by a series that is good to 0.3% here and needs no slow import."""
    return Z + ((Z**3 + Z) / 4 + (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96 / freedom) / freedom


def _by_seed(standings: Sequence[Standing]) -> tuple[Array, Array]:
    """Return each entry's privacy for each seed, and 1 where it has played that seed."""
    seeds = sorted({seed for standing in standings for seed in standing.seeds})
    scores, played = np.zeros((2, len(standings), len(seeds)))
    for row, standing in enumerate(standings):
        own = np.searchsorted(seeds, standing.seeds)
        scores[row, own], played[row, own] = standing.result.credited, 1
    return scores, played


def _centred_samples(standings: Sequence[Standing]) -> Array:
    """Scale the groups' scores so that a squared distance is the variance of a mean difference."""
    found = [[match.samples for match in standing.result.matches] for standing in standings]
    sizes = {len(samples) for own in found for samples in own} - {0}
    groups = sizes.pop() if len(sizes) == 1 else 0
    centred = np.zeros((len(standings), groups))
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

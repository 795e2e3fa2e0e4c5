"""This module fits a curve to the prices of a search's trials, and finds where it meets the budget.

The curve is logistic in a setting's position: it rises from a floor as a power of the strength,
and levels off when the model is useless. Every curve of a grid is weighed by how well it explains
the trials, so the fit has an answer after one trial, and one wild training cannot pull it away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
USELESS = 90.0
"""A model that only guesses loses about this many points."""
MISFIT = 0.25
"""No real curve is logistic, so a price may be off by this share of its distance to the budget."""
SURE = 2.5
"""A price that is this many errors from the budget is surely on that side of it."""
_CELLS, _OVERHANG, _FREEDOM = 24, 0.25, 4
_STEEPER = np.linspace(-3, 3, 19)
# The floor lies this many budgets below the budget. It is usually 1, the undefended accuracy.
_DEPTHS, _DEPTH_ODDS = np.array([1.4, 1, 0.7, 0.4, 0.15]), np.array([2, 10, 2, 1, 1])


@dataclass(frozen=True)
class PriceCurve:
    crossing: float
    """The price meets the budget at this position, which may lie outside the range."""
    prices: list[float]
    """These are the curve's prices at the trials' positions."""


def price_error(price: float, images: int) -> float:
    """Return the standard error of a price in points. It comes from the answers that changed."""
    share = min(0.5, abs(price) / 100)
    return 100 * math.sqrt((1.3 * share + 1 / images) / images)


def fit_prices(
    positions: Sequence[float], prices: Sequence[float], budget: float, error: float, slope: float
) -> PriceCurve:
    """`error` is that of a price near the budget. `slope` is the usual one of its logarithm."""
    x, excess = np.array(positions), np.array(prices) - budget
    edges = _cell_edges(x, excess / error)
    crossings = (edges[1:] + edges[:-1]) / 2
    crossing, steeper, depth = (a[..., None] for a in np.ix_(crossings, _STEEPER, _DEPTHS))
    below, above = depth * max(budget, error), max(USELESS - budget, budget)
    logit = slope * np.exp(steeper) * (x - crossing) + np.log(below / above)
    curves = (below + above) * (1 + np.tanh(logit / 2)) / 2 - below

    def stretched(distance: Array) -> Array:
        """Its unit is the sampling error near the budget, and the misfit far from it."""
        return np.arcsinh(distance * MISFIT / error) / MISFIT

    misses = stretched(excess) - stretched(curves)
    log_odds = -(_FREEDOM + 1) / 2 * np.log1p(misses**2 / _FREEDOM).sum(-1)
    odds = np.exp(log_odds - log_odds.max() - _STEEPER[:, None] ** 2 / 2) * _DEPTH_ODDS
    # Whoever declares a range puts the useful settings nearer to its middle than to its ends.
    odds *= (np.diff(edges) / (1 + ((crossings - 0.5) / 0.3) ** 2))[:, None, None]
    odds /= odds.sum()
    median = np.interp(0.5, np.append(0, odds.sum((1, 2)).cumsum()), edges)
    return PriceCurve(float(median), (budget + np.tensordot(odds, curves, 3)).tolist())


def _cell_edges(x: Array, excess: Array) -> Array:
    """Divide each gap between trials, within the bracket that the sure ones leave."""
    high = x[excess > SURE].min(initial=max(1, x.max()) + _OVERHANG)
    low = x[(excess < -SURE) & (x < high)].max(initial=min(0, x.min()) - _OVERHANG)
    knots = np.unique([low, *x[(low < x) & (x < high)], high])
    steps = np.linspace(0, len(knots) - 1, _CELLS * (len(knots) - 1) + 1)
    return np.asarray(np.interp(steps, np.arange(len(knots)), knots))

"""This module gives intervals over seeds and over images.

scipy is slow to import, so it is imported only once there are several seeds.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

CONFIDENCE = 0.95
_QUANTILE = (1 + CONFIDENCE) / 2
Z = NormalDist().inv_cdf(_QUANTILE)


def half_width(values: Sequence[float]) -> float | None:
    """Return half of Student's interval for the mean. A single value has none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, _QUANTILE)) * math.sqrt(variance(values) / len(values))


def spread(values: Sequence[float], most: float = math.inf) -> tuple[float, float, bool]:
    """Return a bar's reach below and above the mean, and whether it is the values' range.

    Student's interval for two values is thirteen times their range, and tells a reader nothing.
    Nor does one that passes zero, or the `most` that a value can be.
    """
    mean, half = fmean(values), half_width(values) or 0.0
    if len(values) == 2 or half > min(abs(mean), most - mean):
        return max(0.0, mean - min(values)), max(0.0, max(values) - mean), True
    return half, half, False


def sampling_error(share: float, count: float) -> float:
    """Return half the interval of a share that was measured on this many images."""
    return Z * math.sqrt(share * (1 - share) / count)

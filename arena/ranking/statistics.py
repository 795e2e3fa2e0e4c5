"""This module gives intervals over seeds, and tests whether two entries differ.

scipy is slow to import, so it is imported only once there are several seeds.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev, variance

CONFIDENCE = 0.95
_QUANTILE = (1 + CONFIDENCE) / 2
_Z = NormalDist().inv_cdf(_QUANTILE)


def half_width(values: Sequence[float]) -> float | None:
    """Return half of Student's interval for the mean. A single value has none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, _QUANTILE)) * math.sqrt(variance(values) / len(values))


def spread(values: Sequence[float]) -> tuple[float, float, bool]:
    """Return a bar's reach below and above the mean, and whether it is the values' range.

    Student's interval for two values is thirteen times their range, and tells a reader nothing.
    """
    mean, half = fmean(values), half_width(values) or 0.0
    if len(values) == 2 or half > abs(mean):
        return max(0.0, mean - min(values)), max(0.0, max(values) - mean), True
    return half, half, False


def seeds_tell_apart(a: Sequence[float], b: Sequence[float]) -> bool:
    """Apply Welch's test. A single seed borrows the other entry's spread."""
    if len(set(a)) == len(set(b)) == 1:  # Without any spread, every difference counts.
        return a[0] != b[0]
    from scipy.stats import ttest_ind_from_stats

    first, second = ((fmean(x), stdev(x) if len(x) > 1 else 0.0, len(x)) for x in (a, b))
    test = ttest_ind_from_stats(*first, *second, equal_var=1 in (len(a), len(b)))
    return bool(test.pvalue < 1 - CONFIDENCE)


def shares_tell_apart(a: float, a_count: float, b: float, b_count: float) -> bool:
    """Test whether two success rates differ by more than their sampling error."""
    pooled = (a * a_count + b * b_count) / (a_count + b_count)
    error = math.sqrt(max(0.0, pooled * (1 - pooled)) * (1 / a_count + 1 / b_count))
    return abs(a - b) > _Z * error


def sampling_error(share: float, count: int) -> float:
    """Return half the interval of a share that was measured on this many images."""
    return _Z * math.sqrt(share * (1 - share) / count)

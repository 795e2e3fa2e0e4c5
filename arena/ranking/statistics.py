"""Intervals over seeds, and whether two entries can be told apart."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

CONFIDENCE = 0.95


def _critical(degrees: float) -> float:
    from scipy.special import stdtrit  # Slow to import, and a single seed never needs it.

    return float(stdtrit(degrees, (1 + CONFIDENCE) / 2))


def half_width(values: Sequence[float]) -> float | None:
    """Half of Student's interval for the mean; a single value has none."""
    if len(values) < 2:
        return None
    return _critical(len(values) - 1) * math.sqrt(variance(values) / len(values))


def spread(values: Sequence[float]) -> tuple[float, float, bool]:
    """How far to show them below and above their mean, and whether that is just their range.

    Student's interval for two values is thirteen times their range, and tells a reader nothing.
    """
    mean, half = fmean(values), half_width(values) or 0.0
    if len(values) == 2 or half > abs(mean):
        return max(0.0, mean - min(values)), max(0.0, max(values) - mean), True
    return half, half, False


def seeds_tell_apart(a: Sequence[float], b: Sequence[float]) -> bool:
    """Welch's test. A single seed borrows the other entry's spread; two are taken as they are."""
    gap = abs(fmean(a) - fmean(b))
    few, many = sorted((a, b), key=len)
    if len(many) < 2 or gap == 0:
        return gap > 0
    if len(few) < 2:
        return gap > _critical(len(many) - 1) * math.sqrt(variance(many) * (1 + 1 / len(many)))
    errors = [(variance(values) / len(values), len(values) - 1) for values in (a, b)]
    total = sum(error for error, _ in errors)
    if total == 0:
        return True
    degrees = 1 / sum((error / total) ** 2 / freedom for error, freedom in errors)
    return gap > _critical(degrees) * math.sqrt(total)


def shares_tell_apart(a: float, a_count: float, b: float, b_count: float) -> bool:
    """Whether two success rates differ by more than drawing that few images would explain."""
    pooled = (a * a_count + b * b_count) / (a_count + b_count)
    error = math.sqrt(max(0.0, pooled * (1 - pooled)) * (1 / a_count + 1 / b_count))
    return abs(a - b) > NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error


def sampling_error(share: float, count: int) -> float:
    """Half the interval of a share that was measured on this many images."""
    return NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(share * (1 - share) / count)

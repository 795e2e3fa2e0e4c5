"""Parameters that a search chooses, and the scale on which it moves them."""

import math
import typing
from dataclasses import dataclass, fields
from typing import Any

from arena.errors import InputError, require

WORD = "tune"
_LOGARITHMIC_RATIO = 10
_DIGITS = 3
_MOST_DECADES = 4


@dataclass(frozen=True)
class Tune:
    """`tune(a, b)` as typed; a bare `tune` has no ends."""

    ends: tuple[float, ...] = ()

    def __str__(self) -> str:
        return WORD + (f"({', '.join(map(repr, self.ends))})" if self.ends else "")


@dataclass(frozen=True)
class Range:
    start: float
    stop: float
    whole: bool
    ordered: bool
    """Whether `start` is known to be the weaker end."""
    is_open: bool = False
    """A declared range goes on beyond its strongest end, where one that was typed stops."""

    @property
    def _is_logarithmic(self) -> bool:
        low, high = sorted(map(abs, (self.start, self.stop)))
        return self.start * self.stop > 0 and high >= _LOGARITHMIC_RATIO * low

    @property
    def _growth(self) -> float:
        """Beyond the range, the value's logarithm keeps this slope, so it never crosses zero."""
        if self._is_logarithmic:
            return math.log(self.stop / self.start)
        return (self.stop - self.start) / self.stop if self.stop else 0

    @property
    def usual_slope(self) -> float:
        """A price usually grows as the square of a strength, so its logarithm has this slope."""
        return 2 * abs(self._growth) if self._is_logarithmic else 5

    def at(self, position: float) -> float:
        """Return the value at a position, rounded so that it can be typed again.

        The range runs from position 0 to 1.
        """
        position = position if self.is_open else min(position, 1)
        if position in (0, 1) or self.start == self.stop:
            value = self.stop if position else self.start
            return round(value) if self.whole else float(value)
        if self._is_logarithmic or position > 1:
            value = self.stop * math.exp(self._growth * (position - 1))
        else:
            value = self.start + (self.stop - self.start) * position
        if self.whole:
            return round(value) if position < 1 else round(value) or round(self.stop)
        # A narrow range far from zero needs more digits to be told apart.
        narrowness = max(abs(self.start), abs(self.stop)) / abs(self.stop - self.start)
        return float(f"{value:.{_DIGITS + max(0, int(math.log10(narrowness)))}g}")

    def position(self, value: float) -> float:
        if value == self.start:
            return 0
        share = (value - self.start) / (self.stop - self.start) if self.stop != self.start else 0
        if (self._is_logarithmic or share > 1) and value * self.stop > 0:
            return 1 + math.log(value / self.stop) / self._growth
        return share if value or not self._is_logarithmic else math.inf

    def holds(self, value: float) -> bool:
        return min(self.start, self.stop) <= value <= max(self.start, self.stop)

    def further(self, position: float) -> float:
        """Return where a search may go once this position fits: to ten times the strength."""
        if not (self.is_open and self._growth):
            return position
        tenfold = math.log(10) / abs(self._growth)
        # A whole number may count steps or layers, and so cost time in proportion.
        return min(position + tenfold, 1 + tenfold * (1 if self.whole else _MOST_DECADES))


def number_type(plugin: type, key: str) -> type | None:
    """`int` or `float`, if that parameter takes numbers and no text."""
    try:
        hint: Any = typing.get_type_hints(plugin).get(key)
    except NameError:
        return None
    kinds = set(typing.get_args(hint) or [hint]) - {type(None)}
    return (float if float in kinds else int) if kinds and kinds <= {int, float} else None


def declared(plugin: type) -> dict[str, tuple[float, float]]:
    is_parameter = any(field.name == "tunable" for field in fields(plugin))
    ranges = {} if is_parameter else getattr(plugin, "tunable", {})
    sound = isinstance(ranges, dict) and all(
        number_type(plugin, key) and isinstance(ends, tuple | list) and len(ends) == 2
        for key, ends in ranges.items()
    )
    require(sound, f"{plugin.__name__}.tunable must map numeric fields to (weakest, strongest)")
    return dict(ranges)


def range_of(plugin: type, key: str, tune: Tune, shown: str) -> Range:
    kind, own = number_type(plugin, key), declared(plugin).get(key)
    require(kind is not None, f"{shown}: only a parameter annotated int or float can be tuned")
    if not tune.ends and own is None:
        raise InputError(
            f"{shown}: it declares no range for {key}. Write {key}=tune(0.01, 100), or add "
            f'tunable = {{"{key}": (weakest, strongest)}} to its class'
        )
    start, stop = tune.ends or own or ()
    require(all(map(math.isfinite, (start, stop))), f"{shown}: the ends must be finite")
    require(start != stop, f"{shown}: the ends must differ")
    whole = kind is int
    require(not whole or start % 1 == stop % 1 == 0, f"{shown}: the ends must be whole numbers")
    if own and (start < stop) != (own[0] < own[1]):
        start, stop = stop, start
    return Range(start, stop, whole, ordered=own is not None, is_open=not tune.ends)

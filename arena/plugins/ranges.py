"""Parameters that a search chooses, and the scale on which it moves them."""

import math
import typing
from dataclasses import dataclass, fields
from typing import Any

from arena.errors import InputError, require

WORD = "tune"
_LOGARITHMIC_RATIO = 10
_DIGITS = 3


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

    def at(self, position: float) -> float:
        """The value at a position from 0 to 1, rounded so that it can be typed again."""
        low, high = sorted(map(abs, (self.start, self.stop)))
        if position in (0, 1):
            value = self.stop if position else self.start
        elif self.start * self.stop > 0 and high >= _LOGARITHMIC_RATIO * low:
            value = self.start * (self.stop / self.start) ** position
        else:
            value = self.start + (self.stop - self.start) * position
        if self.whole:
            return round(value)
        # A narrow range far from zero needs more digits to be told apart.
        digits = _DIGITS + max(0, int(math.log10(high / abs(self.stop - self.start))))
        return float(value if position in (0, 1) else f"{value:.{digits}g}")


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
    return Range(start, stop, whole, ordered=own is not None)

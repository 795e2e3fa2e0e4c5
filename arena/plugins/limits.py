"""The bound on the loops of built-in plugins, kept here since editing them makes rows stale."""

from dataclasses import fields, is_dataclass
from typing import Any

from arena.errors import require

ENDLESS = 10**9
"""No loop this long ends: it takes twelve days at a millisecond a step."""
_LOOPS = ("steps", "epochs", "rounds", "draws", "samples", "candidates", "crops")


def require_finite_work(plugin: Any, title: str) -> None:
    """Only a built-in's loop counts are limited, since a user's numbers may mean anything."""
    kind = type(plugin)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("arena.")]
    names = {f.name for base in ours if is_dataclass(base) for f in fields(base)}
    if isinstance(getattr(kind, "budget_parameter", None), property):  # It uses one of several.
        names &= {plugin.budget_parameter}
    for name in sorted(names):
        value = getattr(plugin, name)
        require(
            not (name.endswith(_LOOPS) and isinstance(value, int) and value >= ENDLESS),
            f"{title}({name}={value}): should be less than {ENDLESS}",
        )

"""Who takes part in an audit, and with what budget."""

from collections.abc import Sequence
from typing import Any

from arena.api.attack import Attack
from arena.api.audit_views import AttributeView, LinkageView
from arena.api.defense import Defense, overrides, parts, shapes_training
from arena.auditing.planning.track import AuditTrack
from arena.errors import require
from arena.plugins.entrants import Entrant, resolve
from arena.plugins.registry import built_in_name
from arena.store.records import UNDEFENDED
from arena.tracks.activations.doubling import budget_of
from arena.tracks.catalogue import view_of

DEFAULT_ATTACKS = ("linear", "refiner", "optimize", "l1")
"""In the order in which they run: an exact copy spares the rest."""
QUESTIONS = {LinkageView: "linkage", AttributeView: "attribute"}
# Budgets that a CPU gets through at 224×224; a SPEC's own values take precedence.
BUDGETS: dict[str, dict[str, Any]] = {
    **{level: {"steps": 200} for level in ("l0", "l1", "l2", "l3")},
    "optimize": {"steps": 150},
    "advnoise": {"surrogate": "l0", "steps": 100},
}
REFINER_STEPS = 60
# On large images the default attacks begin with less, and get more while they improve.
LARGE_PIXELS = 96**2
FIRST_STEPS = {"refiner": 30, "optimize": 40, "l1": 50}


def _for_built_ins(budgets: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {built_in_name(name): budget for name, budget in budgets.items()}


def defenders(defenses: Sequence[str | Defense]) -> list[Entrant[Defense]]:
    found = resolve(Defense, [UNDEFENDED, *defenses], _for_built_ins(BUDGETS))
    for defense in found:
        require(
            not any(shapes_training(p) or overrides(p, "plan") for p in parts(defense.plugin)),
            f"{defense.label} changes training, and an audit trains nothing; use a tournament",
        )
    return found


def attackers(attacks: Sequence[str | Attack], pixels: int = 0) -> list[Entrant[Attack]]:
    """Linkage and inference are always asked: by the built-in attacks, unless others are named."""
    budgets = BUDGETS | {"refiner": {"steps": REFINER_STEPS}}
    if not attacks and pixels > LARGE_PIXELS:
        budgets |= {name: {"steps": steps} for name, steps in FIRST_STEPS.items()}
    found = resolve(
        Attack, attacks or [*map(built_in_name, DEFAULT_ATTACKS)], _for_built_ins(budgets)
    )
    views = [view_of(type(attack.plugin)) for attack in found]
    for attack, view in zip(found, views, strict=True):
        require(
            view in AuditTrack.views,
            f"{attack.label} takes a {view.__name__}, which an audit lacks; use a tournament",
        )
        budget_of(attack.plugin)
    unasked = [built_in_name(name) for view, name in QUESTIONS.items() if view not in views]
    return resolve(Attack, unasked, {}) + found

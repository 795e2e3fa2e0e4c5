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
from arena.tracks.classes.track import ClassTrack

DEFAULT_ATTACKS = ("linear", "refiner", "optimize", "l1")
"""They run in this order, and the rest are skipped once one has made an exact copy."""
QUESTIONS = {LinkageView: "linkage", AttributeView: "attribute"}
# A CPU gets through these budgets at 224×224. A SPEC's own values take precedence.
BUDGETS: dict[str, dict[str, Any]] = {
    **{level: {"steps": 200} for level in ("l0", "l1", "l2", "l3")},
    "refiner": {"steps": 60},
    "optimize": {"steps": 150},
    "advnoise": {"surrogate": "l0", "steps": 100},
}
# On large images the default attacks begin with less, and get more while they improve.
LARGE_PIXELS = 96**2
LARGE_BUDGETS = {"refiner": {"steps": 30}, "optimize": {"steps": 40}, "l1": {"steps": 50}}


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


def on_classes(attack: str | Attack) -> bool:
    return view_of(type(resolve(Attack, [attack], {})[0].plugin)) in ClassTrack.views


def attackers(attacks: Sequence[str | Attack], pixels: int = 0) -> list[Entrant[Attack]]:
    """The built-in attacks try linkage and inference, unless the user names others for that."""
    is_large = not attacks and pixels > LARGE_PIXELS
    budgets = BUDGETS | LARGE_BUDGETS if is_large else BUDGETS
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

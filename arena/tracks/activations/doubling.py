"""This module doubles the budgets of the attacks on one entry, and extrapolates their gains."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import overrides
from arena.engine.stages.graph import Graph, Prospect
from arena.errors import require
from arena.ranking.comparison import NEGLIGIBLE_GAIN
from arena.ranking.standings import lowered
from arena.store.records import Effort
from arena.store.tracks import Column
from arena.tracks.activations.stages import Guess, Measure, Reconstruct
from arena.tracks.activations.track_info import CONVERGED_GAIN

HORIZON = 4
"""Gains are extrapolated over this many further doublings."""
USUAL_DECAY, FASTEST_DECAY, SMALL_GAIN = 0.7, 0.5, 0.05


def changes_of(privacy: Sequence[float]) -> list[float]:
    """Return the share of the best score so far that each doubling took off, or else added."""
    bests = itertools.accumulate(privacy, min)
    pairs = zip(bests, privacy[1:], strict=False)
    return [(best - new) / abs(best) if best else 0.0 for best, new in pairs]


def extrapolated(privacy: Sequence[float]) -> float:
    """Return the share of the score that the doublings up to the horizon would take off.

    While an error falls as a power of the budget, each doubling gains the same share. Near its
    floor the gains shrink by a steady factor. Small gains are too noisy to tell that factor.
    """
    # A doubling that lost ground shows noise which may as well have hidden a gain.
    *earlier, gain = (max(change, min(-change / 2, SMALL_GAIN)) for change in changes_of(privacy))
    decay = USUAL_DECAY
    if earlier:
        decay = (gain + USUAL_DECAY * SMALL_GAIN) / (earlier[-1] + SMALL_GAIN)
        decay = min(max(decay, FASTEST_DECAY), 1)
        gain = (2 * gain + decay * earlier[-1]) / 3
    return 1 - math.prod(1 - min(gain, 1) * decay**ahead for ahead in range(1, HORIZON + 1))


def budget_of(attack: Attack) -> float | None:
    if (name := attack.budget_parameter) is None:
        return None
    fields = [f.name for f in dataclasses.fields(attack) if f.init]  # type: ignore[arg-type]
    value = getattr(attack, name) if name in fields else None
    require(
        type(value) in (int, float) and value > 0,  # type: ignore[operator]
        f"{type(attack).__name__}.budget_parameter must name a field that holds a positive number, "
        f"and {name!r} does not",
    )
    return value


def _doubled(attack: Attack) -> Attack | None:
    if (budget := budget_of(attack)) is None:
        return None
    try:
        return dataclasses.replace(attack, **{str(attack.budget_parameter): 2 * budget})  # type: ignore[type-var]
    except Exception:  # It has a limit of its own.
        return None


@dataclass(eq=False)
class Doubling:
    """One attack at ever larger budgets."""

    levels: list[Measure]
    next_level: Callable[[Attack, Measure], Measure]
    reached: int = 0
    """Its doublings in earlier runs. It keeps them, or a new rival could raise the score."""
    privacy: list[float] = field(default_factory=list)
    """What each finished level left of it on the attacker's held-out images."""

    def double(self) -> bool:
        if attack := _doubled(self.levels[-1].attempt.attack):
            self.levels.append(self.next_level(attack, self.levels[-1]))
        return attack is not None

    def may_double(self, most: int) -> bool:
        return len(self.levels) <= most and _doubled(self.levels[-1].attempt.attack) is not None

    @property
    def is_sound(self) -> bool:
        """It tells whether every level has ended with a score."""
        return len(self.privacy) == len(self.levels)

    @property
    def last_gain(self) -> float | None:
        return max(0.0, changes_of(self.privacy)[-1]) if len(self.privacy) > 1 else None

    def expected_gain(self, score: Column) -> float:
        if budget_of(self.levels[0].attempt.attack) is None:
            return 0.0
        return extrapolated(self.privacy) if len(self.privacy) > 1 else score.assumed_gain

    def floor(self, score: Column) -> float:
        return lowered(min(self.privacy), self.expected_gain(score))

    @property
    def best(self) -> Measure:
        return self.levels[self.privacy.index(min(self.privacy)) if self.privacy else 0]

    @property
    def converged(self) -> bool | None:
        """An audit has no ranks, so it goes by the last gain alone."""
        return None if self.last_gain is None else self.last_gain < CONVERGED_GAIN

    def effort(self, **verdict: Any) -> Effort | None:
        if (budget := budget_of(self.levels[-1].attempt.attack)) is None:
            return None
        doublings = len(self.levels) - 1
        return Effort(budget=budget, doublings=doublings, last_gain=self.last_gain, **verdict)


def doubling_of(
    graph: Graph, label: str, attack: Attack, controls: Guess, ranks_by: str, **attempt: Any
) -> Doubling:
    """The attack at its own budget. `attempt` has the other fields of its `Reconstruct` stages."""
    when = attempt["release"].occasion

    def level(attack: Attack, below: Measure | None) -> Measure:
        name = f"{label} against {graph.defense.label}{when}"
        name += f", {attack.budget_parameter} doubled to {budget_of(attack):g}" if below else ""
        earlier = below and below.attempt
        stage = graph.add(Reconstruct, name, attack=attack, earlier=earlier, **attempt)
        return graph.add(
            Measure, f"score {name}", attempt=stage, controls=controls, ranks_by=ranks_by
        )

    sends_plainly = not any(overrides(part, "release") for part in attempt["release"].parts)
    return Doubling([level(attack.unopposed() if sends_plainly else attack, None)], level)


def _read(graph: Graph, doubled_attacks: Sequence[Doubling], score: Column) -> bool:
    """Give each attack its levels' held-out scores, unless some level has yet to end."""
    unread = [doubling for doubling in doubled_attacks if not doubling.is_sound]
    if graph.values([level for doubling in unread for level in doubling.levels]) is None:
        return False
    for doubling in unread:
        found = [one.rehearsal for one in graph.values(doubling.levels) or () if one]
        doubling.privacy = [score.privacy(value) for value in found if value is not None]
    return True


def double_while_gaining(graph: Graph, doubling: Doubling, score: Column, most: int) -> None:
    """This is an audit's rule: it goes on until a doubling gains next to nothing."""
    while _read(graph, [doubling], score) and doubling.is_sound:
        if doubling.converged or not doubling.may_double(most):
            return
        doubling.double()


def double_for_ranks(
    graph: Graph, doubled_attacks: Sequence[Doubling], score: Column, most: int
) -> Sequence[Prospect | None]:
    """Double the leading attack once, and then another budget for each round that was granted.

    It returns each attack's prospect, or None for all until they have ended, or if one failed.
    """
    prospects: Sequence[Prospect | None] = [None] * len(doubled_attacks)
    for turn in range(graph.granted + 2 if most else 0):
        if not _read(graph, doubled_attacks, score) or not all(d.is_sound for d in doubled_attacks):
            break
        able = [doubling for doubling in doubled_attacks if doubling.may_double(most)]
        if turn:  # Only a gain that would change the entry's score is worth having.
            lead = lowered(min(min(one.privacy) for one in doubled_attacks), NEGLIGIBLE_GAIN)
            able = [doubling for doubling in able if doubling.floor(score) < lead]
        if turn > graph.granted:
            prospects = [
                Prospect(min(one.privacy), one.expected_gain(score), one in able)
                for one in doubled_attacks
            ]
        elif able:
            min(able, key=lambda one: (one.floor(score), one.levels[0].key)).double()
    # The prospects leave these out, so that an interrupted run decides as a whole one does.
    for doubling in doubled_attacks:
        for _ in range(doubling.reached + 1 - len(doubling.levels)):
            doubling.double()
    if most:
        _read(graph, doubled_attacks, score)
    return prospects

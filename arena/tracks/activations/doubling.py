"""Doubling the budgets of the attacks on one entry until more effort stops paying."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import overrides
from arena.engine.stages.graph import Graph
from arena.errors import require
from arena.store.records import Effort
from arena.store.tracks import Column
from arena.tracks.activations.stages import Guess, Measure, Reconstruct
from arena.tracks.activations.track_info import CONVERGED_GAIN

# A rival this near the leader may overtake it with a budget of its own.
CONTENDING = 0.25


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


@dataclass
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

    @property
    def last_gain(self) -> float | None:
        if len(self.privacy) < 2:
            return None
        before = min(self.privacy[:-1])
        return max(0.0, before - self.privacy[-1]) / abs(before) if before else 0.0

    @property
    def converged(self) -> bool | None:
        return None if self.last_gain is None else self.last_gain < CONVERGED_GAIN

    @property
    def best(self) -> Measure:
        return self.levels[self.privacy.index(min(self.privacy)) if self.privacy else 0]

    @property
    def effort(self) -> Effort | None:
        if (budget := budget_of(self.levels[-1].attempt.attack)) is None:
            return None
        return Effort(
            budget=budget,
            doublings=len(self.levels) - 1,
            last_gain=self.last_gain,
            converged=self.converged,
        )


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


def double_budgets(
    graph: Graph, doubled_attacks: Sequence[Doubling], score: Column, doublings: int
) -> None:
    """Add levels, the leader's first, as far as the finished ones decide."""
    for doubling in doubled_attacks:
        for _ in range(doubling.reached):
            doubling.double()
    unread = [
        (doubling, level) for doubling in doubled_attacks for level in doubling.levels if doublings
    ]
    while found := graph.values([level for _, level in unread]):
        for (doubling, _), measured in zip(unread, found, strict=True):
            if measured and measured.rehearsal is not None:
                doubling.privacy.append(score.privacy(measured.rehearsal))
        sound = [
            doubling
            for doubling in doubled_attacks
            if len(doubling.privacy) == len(doubling.levels)
        ]
        sound.sort(key=lambda doubling: (min(doubling.privacy), doubling.levels[0].key))
        unread = []
        for doubling in sound:
            lead = min(sound[0].privacy)
            if min(doubling.privacy) - lead > CONTENDING * abs(lead):
                break
            if len(doubling.levels) <= doublings and not doubling.converged and doubling.double():
                unread = [(doubling, doubling.levels[-1])]
                break

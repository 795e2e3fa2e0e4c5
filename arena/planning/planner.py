"""Which stages are wanted, given the protocol and the stages that have ended.

`plan` is a pure function of those two, so every runner, every order of arrival and every rerun
reaches the same stages. `Plan` calls it again only for the contests that a new result concerns.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from arena.contracts.attack import Attack
from arena.contracts.defense import Defense
from arena.plugins.entrants import Entrant
from arena.stages.graph import Graph, Pairing, Setting, Unfinished
from arena.stages.release import Release
from arena.stages.stage import AnyStage
from arena.store.cache import StageCache
from arena.tracks.track import Track


@dataclass(frozen=True, eq=False)
class Contest:
    """One defense with one seed against the attacks of one track."""

    track: Track
    defense: Entrant[Defense]
    attacks: Sequence[Entrant[Attack]]
    seed: int


@dataclass(frozen=True)
class Lineup:
    release: Release
    """Gives the accuracy."""
    pairings: Sequence[Pairing]
    awaited: frozenset[str]
    """The stages on whose results the pairings may yet change."""


def plan(
    setting: Setting, contest: Contest, read: Callable[[AnyStage], Any], known: dict[str, AnyStage]
) -> Lineup:
    """The contest's matches. Their stages are added to `known`."""
    graph = Graph(setting, contest.defense, contest.seed, known, read)
    release = graph.release()
    pairings = list(contest.track.pairings(graph, contest.attacks))
    return Lineup(release, pairings, frozenset(graph.awaited))


class Plan:
    def __init__(self, setting: Setting, contests: Iterable[Contest], cache: StageCache) -> None:
        self.setting, self.cache = setting, cache
        self.stages: dict[str, AnyStage] = {}
        """All that are wanted so far. Parents come before their children."""
        self.cached: set[str] = set()
        self.errors: dict[str, str | None] = {}
        """For each stage that has ended, why it failed."""
        self.contests: dict[Contest, Lineup] = {}
        self._checked: set[str] = set()
        self._waiting: dict[str, list[Contest]] = defaultdict(list)
        self._plan(contests)

    @property
    def pairings(self) -> list[Pairing]:
        return [pairing for planned in self.contests.values() for pairing in planned.pairings]

    @property
    def plugins(self) -> list[Any]:
        """All that its stages may run, including those yet to be planned."""
        entrants: list[Entrant[Any]] = [contest.defense for contest in self.contests]
        entrants += [attack for contest in self.contests for attack in contest.attacks]
        own = [member.plugin for entrant in entrants for member in entrant.members]
        return own + [plugin for stage in self.stages.values() for plugin in stage.plugins]

    @property
    def open(self) -> list[AnyStage]:
        return [stage for key, stage in self.stages.items() if key not in self.errors]

    @property
    def may_grow(self) -> bool:
        return any(planned.awaited for planned in self.contests.values())

    def settle(self, stage: AnyStage, error: str | None) -> tuple[list[Contest], list[AnyStage]]:
        """Hear that a stage has ended. Returns the contests planned anew, and the stages to add."""
        self.errors[stage.key] = error
        due = [
            contest
            for contest in self._waiting.pop(stage.key, [])
            if self.contests[contest].awaited <= self.errors.keys()
        ]
        return due, self._plan(due)

    def _plan(self, contests: Iterable[Contest]) -> list[AnyStage]:
        before = len(self.stages)
        for contest in contests:
            self.contests[contest] = plan(self.setting, contest, self._read, self.stages)
            for key in self.contests[contest].awaited:
                self._waiting[key].append(contest)
        added = list(islice(reversed(self.stages.values()), len(self.stages) - before))
        return [stage for stage in reversed(added) if not self._has_ended(stage)]

    def _has_ended(self, stage: AnyStage) -> bool:
        # The store is asked once: after that, the stage may be running here.
        if stage.key not in self._checked and self.cache.is_intact(stage.key):
            self.cached.add(stage.key)
            self.errors[stage.key] = None
        self._checked.add(stage.key)
        return stage.key in self.errors

    def _read(self, stage: AnyStage) -> Any:
        if not self._has_ended(stage):
            raise Unfinished
        return None if self.errors[stage.key] else stage.stored_values(self.cache)

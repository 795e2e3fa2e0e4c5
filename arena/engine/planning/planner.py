"""Which stages are wanted, given the protocol and the stages that have ended.

`plan` is a pure function of those two, so every runner, every order of arrival and every rerun
reaches the same stages. `Plan` calls it again only for the contests that a new result concerns.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.engine.planning.searching import Broken, SettingSearch
from arena.engine.stages.graph import Graph, Pairing, Setting, Unfinished
from arena.engine.stages.release import Release
from arena.engine.stages.stage import AnyStage, lineage
from arena.errors import InputError
from arena.plugins.entrants import Entrant, with_values
from arena.plugins.memory import Memory, remembering
from arena.store.cache import StageCache
from arena.store.records import Effort, Match, Search
from arena.tracks.catalogue import GUIDE
from arena.tracks.track import Track


@dataclass(frozen=True, eq=False)
class Contest:
    """One defense with one seed against the attacks of one track, on one board."""

    setting: Setting
    track: Track
    defense: Entrant[Defense]
    attacks: Sequence[Entrant[Attack]]
    seed: int
    graph: type[Graph] = Graph
    """Builds its stages. An audit's has a model that is given, and trains none."""
    guide: Track = GUIDE
    """Tries the settings of a tuned defense."""
    settled: Search | None = None
    """A search made elsewhere, whose setting is played without another."""


@dataclass(frozen=True)
class Lineup:
    release: Release
    """Gives the accuracy."""
    pairings: Sequence[Pairing]
    awaited: frozenset[str]
    """The stages on whose results the pairings may yet change."""
    tryouts: Sequence[AnyStage] = ()
    """Those by which a search chooses the defense's setting."""
    search: Search | None = None
    most_to_come: int = 0
    """A bound on the stages that results may yet add."""
    refusal: str | None = None
    """Why it could not be planned further."""

    @property
    def is_provisional(self) -> bool:
        """Whether its stages only stand in for those of a setting that has not been chosen."""
        return bool(self.tryouts) and self.search is None


def plan(graph: Graph, contest: Contest) -> Lineup:
    """The contest's matches. Their stages are added to the graph."""
    if not contest.defense.ranges:
        return _lineup(graph, contest)
    if contest.settled:
        chosen = with_values(contest.defense, contest.settled.chosen)
        return replace(_lineup(replace(graph, defense=chosen), contest), search=contest.settled)
    searcher = SettingSearch(graph, contest.guide)
    try:
        chosen, search = searcher.run()
    except (Unfinished, Broken):
        stand_in = contest.graph(graph.setting, contest.defense, contest.seed)
        lineup = _lineup(stand_in, contest)
        per_tryout = len(stand_in.phases) + 2
        most = lineup.most_to_come + len(stand_in.known) + searcher.most_tryouts * per_tryout
        awaited = frozenset(graph.awaited)
        return replace(lineup, awaited=awaited, tryouts=searcher.stages, most_to_come=most)
    lineup = _lineup(replace(graph, defense=chosen), contest)
    return replace(lineup, tryouts=searcher.stages, search=search)


def _lineup(graph: Graph, contest: Contest) -> Lineup:
    release = graph.release()
    pairings = list(contest.track.pairings(graph, contest.attacks))
    most = sum(pairing.most_to_come for pairing in pairings)
    return Lineup(release, pairings, frozenset(graph.awaited), most_to_come=most)


class Plan:
    def __init__(
        self,
        contests: Sequence[Contest],
        cache: StageCache,
        recorded: Mapping[Setting, Iterable[Match]] | None = None,
    ) -> None:
        self.cache = cache
        self.settings = list(dict.fromkeys(contest.setting for contest in contests))
        """One for each board. Stages that boards have in common run once."""
        self.stages: dict[str, AnyStage] = {}
        """All that are wanted so far. Parents come before their children."""
        self.cached: set[str] = set()
        self.errors: dict[str, str | None] = {}
        """For each stage that has ended, why it failed."""
        self.contests: dict[Contest, Lineup] = {}
        self._checked: set[str] = set()
        self._waiting: dict[str, list[Contest]] = defaultdict(list)
        self._code: Memory = {}
        self._efforts: dict[tuple[Setting, str, int], dict[tuple[str, int | None], Effort]] = {}
        for setting, matches in (recorded or {}).items():
            for match in matches:
                if match.effort:
                    own = self._efforts.setdefault((setting, match.defense, match.seed), {})
                    own[match.attack, match.epoch] = match.effort
        for contest in contests:
            self._plan(contest)

    @property
    def setting(self) -> Setting:
        """The first board's, which outside a study is the only one."""
        return self.settings[0]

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

    @property
    def most_to_come(self) -> int:
        return sum(lineup.most_to_come for lineup in self.contests.values() if lineup.awaited)

    @property
    def failed(self) -> set[str]:
        failed = [key for key, error in self.errors.items() if error]
        return {key for key in failed if not self.was_too_strong(self.stages[key])}

    @property
    def refused(self) -> int:
        return sum(lineup.refusal is not None for lineup in self.contests.values())

    def was_too_strong(self, stage: AnyStage) -> bool:
        """A setting that diverged has told its search what it needed, and is no failure."""
        if not self._diverged(stage):
            return False
        played = [lineup for lineup in self.contests.values() if not lineup.is_provisional]
        ends = [s for one in played for p in one.pairings for s in (one.release, p.stage, *p.tried)]
        return all(needed.key != stage.key for needed in lineage(*ends))

    def settle(self, stage: AnyStage, error: str | None) -> tuple[list[Contest], list[AnyStage]]:
        """Hear that a stage has ended. Returns the contests planned anew, and the stages to add."""
        self.errors[stage.key] = error
        due = [
            contest
            for contest in self._waiting.pop(stage.key, [])
            if self.contests[contest].awaited <= self.errors.keys()
        ]
        return due, [added for contest in due for added in self._plan(contest)]

    def _plan(self, contest: Contest) -> list[AnyStage]:
        before, searches = len(self.stages), bool(contest.defense.ranges)
        graph = contest.graph(
            contest.setting,
            contest.defense,
            contest.seed,
            known=self.stages,
            read=partial(self._read, searches=searches),
            diverged=self._diverged,
            efforts=self._efforts.get((contest.setting, contest.defense.version, contest.seed), {}),
        )
        try:
            with remembering(self._code):
                lineup = plan(graph, contest)
        except InputError as error:
            if contest not in self.contests:  # Nothing has run yet.
                raise
            lineup = replace(self.contests[contest], awaited=frozenset(), refusal=str(error))
        self.contests[contest] = lineup
        for key in lineup.awaited:
            self._waiting[key].append(contest)
        added = list(islice(reversed(self.stages.values()), len(self.stages) - before))
        return [stage for stage in reversed(added) if not self._has_ended(stage, searches)]

    def _has_ended(self, stage: AnyStage, searches: bool) -> bool:
        # The store is asked once: after that, the stage may be running here.
        if stage.key not in self._checked:
            self._checked.add(stage.key)
            intact = self.cache.is_intact(stage.key)
            # Elsewhere a divergence is tried again, but a search must replay without running.
            error = self._divergence(stage) if searches and not intact else None
            if intact or error:
                self.cached.add(stage.key)
                self.errors[stage.key] = error
        return stage.key in self.errors

    def _divergence(self, stage: AnyStage) -> str | None:
        unfinished = (one for one in lineage(stage) if self.cache.receipt(one.key) is None)
        return next(filter(None, (self.cache.divergence(one.key) for one in unfinished)), None)

    def _diverged(self, stage: AnyStage) -> bool:
        return self._divergence(stage) is not None

    def _read(self, stage: AnyStage, searches: bool) -> Any:
        if not self._has_ended(stage, searches):
            raise Unfinished
        return None if self.errors[stage.key] else stage.stored_values(self.cache)

"""Which stages are wanted, given the protocol and the stages that have ended.

`plan` is a pure function of those two, so every runner, every order of arrival and every rerun
reaches the same stages. `Plan` calls it again only for the groups that a new result concerns.
More effort is granted in rounds, each decided when all the groups of a track have come to rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.engine.planning.rivalry import HeldOutResult, on_record, open_entries
from arena.engine.planning.searching import SettingSearch
from arena.engine.planning.trials import Broken, Trials
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol, Unfinished
from arena.engine.stages.release import Release
from arena.engine.stages.stage import AnyStage, lineage
from arena.errors import InputError
from arena.plugins.entrants import Entrant, with_values
from arena.plugins.memory import Memory, remembering
from arena.store.cache import StageCache
from arena.store.records import Match, Search
from arena.tracks.catalogue import GUIDE
from arena.tracks.track import Track


@dataclass(frozen=True, eq=False)
class MatchGroup:
    """One defense with one seed against the attacks of one track, on one board."""

    resolved: ResolvedProtocol
    track: Track
    defense: Entrant[Defense]
    attacks: Sequence[Entrant[Attack]]
    seed: int
    graph: type[Graph] = Graph
    """This class builds the stages. An audit's subclass trains no model."""
    guide: Track = GUIDE
    """This track tries the settings of a tuned defense."""
    settled: Search | None = None
    """If the search was made elsewhere, its setting is played as it is."""
    has_unknown_rivals: bool = False
    """A result that joins another board keeps an open rank, since any rival may come."""


@dataclass(frozen=True)
class PlannedGroup:
    release: Release
    """This stage measures the accuracy."""
    planned_matches: Sequence[PlannedMatch]
    awaited: frozenset[str]
    """The stages on whose results the matches may yet change."""
    client_alone: Release | None = None
    tuning_trials: Sequence[AnyStage] = ()
    """A search chooses the defense's setting by these stages."""
    ventures: Sequence[AnyStage] = ()
    """These trials lie beyond a declared range. If one fails, its setting is too strong."""
    expected: Mapping[AnyStage, int] = field(default_factory=dict)
    """A search that is under way will probably add so many stages like each of these."""
    search: Search | None = None
    most_to_come: int = 0
    """A bound on the stages that results may yet add."""
    refusal: str | None = None
    """Why it could not be planned further."""

    @property
    def is_provisional(self) -> bool:
        """Whether its stages only stand in for those of a setting that has not been chosen."""
        return bool(self.tuning_trials) and self.search is None


def plan(graph: Graph, group: MatchGroup) -> PlannedGroup:
    """The group's matches. Their stages are added to the graph."""
    if not group.defense.ranges:
        return _planned_group(graph, group)
    if group.settled:
        chosen = with_values(group.defense, group.settled.chosen)
        return replace(_planned_group(replace(graph, defense=chosen), group), search=group.settled)
    trials = Trials(graph, group.guide)
    searcher = SettingSearch(trials)
    try:
        search = searcher.run()
    except (Unfinished, Broken):
        stand_in = group.graph(graph.resolved, group.defense, group.seed)
        planned_group = _planned_group(stand_in, group)
        further = sum(trials.typical(*searcher.to_come(most=True)).values())
        # The chosen setting is one that was tried, so its training is no further stage.
        playing = {stage: 1 for stage in stand_in.known.values() if stage.kind != "train"}
        planned_group = replace(
            planned_group,
            awaited=frozenset(graph.awaited),
            expected=trials.typical(*searcher.to_come(most=False)) | playing,
            most_to_come=planned_group.most_to_come + len(stand_in.known) + further,
        )
    else:
        chosen = with_values(group.defense, search.chosen)
        planned_group = _planned_group(replace(graph, defense=chosen), group)
        planned_group = replace(planned_group, search=search)
    return replace(planned_group, tuning_trials=trials.stages, ventures=trials.ventures)


def _planned_group(graph: Graph, group: MatchGroup) -> PlannedGroup:
    release = graph.release()
    planned_matches = list(group.track.planned_matches(graph, group.attacks))
    most = sum(planned_match.most_to_come for planned_match in planned_matches)
    awaited, alone = frozenset(graph.awaited), graph.client_alone()
    return PlannedGroup(release, planned_matches, awaited, alone, most_to_come=most)


@dataclass(eq=False)
class _Rivals:
    """These are the groups of one track on one board, and the results that it already has."""

    recorded: list[HeldOutResult]
    groups: list[MatchGroup] = field(default_factory=list)
    busy: set[MatchGroup] = field(default_factory=set)


class Plan:
    def __init__(
        self,
        groups: Sequence[MatchGroup],
        cache: StageCache,
        recorded: Mapping[ResolvedProtocol, Iterable[Match]] | None = None,
    ) -> None:
        """`recorded` has each board's matches that will still count once this run has begun."""
        self.cache = cache
        self.protocols = list(dict.fromkeys(group.resolved for group in groups))
        """Each board has one. Stages that boards have in common run once."""
        self.stages: dict[str, AnyStage] = {}
        """The stages that are wanted so far. Parents come before their children."""
        self.cached: set[str] = set()
        self.errors: dict[str, str | None] = {}
        """For each stage that has ended, why it failed."""
        self.groups: dict[MatchGroup, PlannedGroup] = {}
        self.wanted_by: dict[str, MatchGroup] = {}
        """For each stage, this is the group that wanted it first."""
        self._checked: set[str] = set()
        self._waiting: dict[str, list[MatchGroup]] = defaultdict(list)
        self._code: Memory = {}
        self._granted: Counter[MatchGroup] = Counter()
        self._reached: dict[ResolvedProtocol, Counter[str]] = defaultdict(Counter)
        on_track: dict[tuple[ResolvedProtocol, str], list[Match]] = defaultdict(list)
        for resolved, matches in (recorded or {}).items():
            for match in matches:
                on_track[resolved, match.track].append(match)
                reached, effort = self._reached[resolved], match.effort
                for stage in match.attack_stages:
                    reached[stage] = max(reached[stage], effort.doublings if effort else 0)
        tracks = dict.fromkeys((group.resolved, group.track.name) for group in groups)
        self._rivals = {key: _Rivals(on_record(on_track[key])) for key in tracks}
        for group in groups:
            self._rivals_of(group).groups.append(group)
            self._plan(group)
        for rivals in self._rivals.values():
            self._grant_effort(rivals)

    @property
    def resolved(self) -> ResolvedProtocol:
        """The first board's protocol. Only a study has several."""
        return self.protocols[0]

    @property
    def planned_matches(self) -> list[PlannedMatch]:
        return [
            planned_match
            for planned in self.groups.values()
            for planned_match in planned.planned_matches
        ]

    @property
    def plugins(self) -> list[Any]:
        """Every plugin that a stage may run, now or once the plan has grown."""
        entrants: list[Entrant[Any]] = [group.defense for group in self.groups]
        entrants += [attack for group in self.groups for attack in group.attacks]
        own = [member.plugin for entrant in entrants for member in entrant.members]
        return own + [plugin for stage in self.stages.values() for plugin in stage.plugins]

    @property
    def open(self) -> list[AnyStage]:
        return [stage for key, stage in self.stages.items() if key not in self.errors]

    @property
    def may_grow(self) -> bool:
        return any(planned.awaited for planned in self.groups.values())

    @property
    def most_to_come(self) -> int:
        growing = (group for one in self._rivals.values() if one.busy for group in one.groups)
        return sum(self.groups[group].most_to_come for group in growing)

    @property
    def failed(self) -> set[str]:
        failed = [key for key, error in self.errors.items() if error]
        return {key for key in failed if not self.was_too_strong(self.stages[key])}

    @property
    def refused(self) -> int:
        return sum(planned_group.refusal is not None for planned_group in self.groups.values())

    def was_too_strong(self, stage: AnyStage) -> bool:
        """A setting that diverged has told its search what it needed, and is no failure."""
        ventures = lineage(*(one for planned in self.groups.values() for one in planned.ventures))
        if not self._diverged(stage) and all(one.key != stage.key for one in ventures):
            return False
        played = [
            planned_group
            for planned_group in self.groups.values()
            if not planned_group.is_provisional
        ]
        ends = [
            s
            for one in played
            for p in one.planned_matches
            for s in (one.release, p.stage, *p.tried)
        ]
        return all(needed.key != stage.key for needed in lineage(*ends))

    def settle(self, stage: AnyStage, error: str | None) -> tuple[list[MatchGroup], list[AnyStage]]:
        """Hear that a stage has ended. Returns the groups planned anew, and the stages to add."""
        self.errors[stage.key] = error
        due = [
            group
            for group in self._waiting.pop(stage.key, [])
            if self.groups[group].awaited <= self.errors.keys()
        ]
        added = [one for group in due for one in self._plan(group)]
        for rivals in dict.fromkeys(map(self._rivals_of, due)):
            granted, more = self._grant_effort(rivals)
            due, added = list(dict.fromkeys([*due, *granted])), added + more
        return due, added

    def _rivals_of(self, group: MatchGroup) -> _Rivals:
        return self._rivals[group.resolved, group.track.name]

    def _grant_effort(self, rivals: _Rivals) -> tuple[list[MatchGroup], list[AnyStage]]:
        """Decide rounds until one has to be waited for. It returns their groups and new stages."""
        granted: list[MatchGroup] = []
        added: list[AnyStage] = []
        while not rivals.busy and (groups := self._with_open_ranks(rivals)):
            self._granted.update(groups)
            granted += groups
            added += [stage for group in groups for stage in self._plan(group)]
        return granted, added

    def _with_open_ranks(self, rivals: _Rivals) -> list[MatchGroup]:
        """Return the groups whose ranks more effort could change, if they may have more."""
        results, wanting = list(rivals.recorded), dict[MatchGroup, None]()
        for group in rivals.groups:
            planned = self.groups[group]
            for match in () if planned.refusal else planned.planned_matches:
                if own := match.prospect:
                    whose = group.defense.version, (match.attack.version, match.epoch), group.seed
                    trained = None if planned.search else planned.release.train.key
                    results.append(HeldOutResult(*whose, own.privacy, own.expected_gain, trained))
                    wanting |= {group: None} if own.wants_more else {}
        if not wanting:
            return []
        first = rivals.groups[0]
        are_open = open_entries(first.track.track_info(first.resolved).ranking, results)
        return [g for g in wanting if g.has_unknown_rivals or g.defense.version in are_open]

    def _plan(self, group: MatchGroup) -> list[AnyStage]:
        before, searches = len(self.stages), bool(group.defense.ranges)
        graph = group.graph(
            group.resolved,
            group.defense,
            group.seed,
            known=self.stages,
            read=partial(self._read, searches=searches),
            diverged=self._diverged,
            granted=self._granted[group],
            reached=self._reached[group.resolved],
        )
        try:
            with remembering(self._code):
                planned_group = plan(graph, group)
        except InputError as error:
            if group not in self.groups:  # Nothing has run yet.
                raise
            planned_group = replace(self.groups[group], awaited=frozenset(), refusal=str(error))
        self.groups[group], busy = planned_group, self._rivals_of(group).busy
        (busy.add if planned_group.awaited else busy.discard)(group)
        for key in planned_group.awaited:
            self._waiting[key].append(group)
        added = list(islice(reversed(self.stages.values()), len(self.stages) - before))
        self.wanted_by |= {stage.key: group for stage in added}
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
        unfinished = (one for one in lineage(stage) if self.cache.stage_result(one.key) is None)
        return next(filter(None, (self.cache.divergence(one.key) for one in unfinished)), None)

    def _diverged(self, stage: AnyStage) -> bool:
        return self._divergence(stage) is not None

    def _read(self, stage: AnyStage, searches: bool) -> Any:
        if not self._has_ended(stage, searches):
            raise Unfinished
        return None if self.errors[stage.key] else stage.stored_values(self.cache)

"""Keeping a board's records in step with the plan."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from arena.api.defense import parts
from arena.engine.planning.admission import admit
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.stages.graph import PlannedMatch, ResolvedProtocol
from arena.engine.stages.release import Price
from arena.engine.stages.stage import AnyStage, lineage
from arena.notices import notice
from arena.store.output import Output
from arena.store.records import BoardInfo, Match
from arena.store.roster import Roster

_VANISHED = "Its result vanished from the store"


class Recorder:
    """Every match is on record as pending before any runs, so a crash leaves rows incomplete."""

    def __init__(
        self,
        output: Output,
        info: BoardInfo,
        resolved: ResolvedProtocol,
        plan: Plan,
        on_match: Callable[[Match, Roster], None],
    ) -> None:
        self.output, self.info, self.plan, self.on_match = output, info, plan, on_match
        self.resolved, self.roster = resolved, Roster([])
        self.written: dict[str, Match] = {}
        self.finished = 0
        """This counts the matches that have ended since the run began."""
        self.waiting: dict[str, list[tuple[MatchGroup, PlannedMatch]]] = defaultdict(list)
        self.score_versions = {
            track_info.name: {
                column.name: column.version for column in track_info.columns if column.version
            }
            for track_info in info.tracks
        }

    def begin(self) -> None:
        boards, board, groups = self.output.boards, self.info.id, self._own(self.plan.groups)
        before = boards.roster(board)[0]
        defenses = {group.defense.version: group.defense for group in groups}
        attacks = {attack.version: attack for group in groups for attack in group.attacks}
        changed, remarks = admit(before, defenses.values(), attacks.values(), self.info.played)
        boards.write(board, self.info, *changed)
        self.roster = Roster([*before.entries.values(), *changed])
        self.written = {slot: m for slot, m in before.records.items() if not before.was_dropped(m)}
        for remark in remarks:
            notice(remark)
        self._follow(groups, announce=False)

    def settled(self, stage: AnyStage, replanned: Iterable[MatchGroup]) -> None:
        for group, planned in self.waiting.pop(stage.key, []):
            if any(planned is one for one in self.plan.groups[group].planned_matches):
                self._record(group, planned, announce=True)
        self._follow(self._own(replanned), announce=True)

    def _own(self, groups: Iterable[MatchGroup]) -> list[MatchGroup]:
        return [group for group in groups if group.resolved is self.resolved]

    def _follow(self, groups: Iterable[MatchGroup], announce: bool) -> None:
        for group in groups:
            for planned in self.plan.groups[group].planned_matches:
                self._record(group, planned, announce)
                alone = self.plan.groups[group].client_alone
                for stage in filter(None, [*self._ends(group, planned), alone]):
                    if stage.key not in self.plan.errors:
                        self.waiting[stage.key].append((group, planned))

    def _record(self, group: MatchGroup, planned: PlannedMatch, announce: bool) -> None:
        match = self._match(group, planned)
        old = self.written.get(match.slot)
        if old and _gets_more_effort(old, match):
            return  # While an attack gets more effort, its result so far stays on the board.
        if old is None or replace(old, played=match.played) != match:
            self.written[match.slot] = match
            self.output.boards.write(self.info.id, match)
            if announce and match.status != "pending":
                self.finished += 1
                self.on_match(match, self.roster)

    def _ends(self, group: MatchGroup, planned: PlannedMatch) -> list[AnyStage]:
        whole = self.plan.groups[group]
        if whole.is_provisional:
            return list(whole.tuning_trials)
        return [planned.stage, whole.release, *planned.tried]

    def _match(self, group: MatchGroup, planned: PlannedMatch) -> Match:
        whole, errors, cache = (self.plan.groups[group], self.plan.errors, self.output.results)
        ends, alone = self._ends(group, planned), list(filter(None, [whole.client_alone]))
        # A search's trials belong to the defense, and outlive any attack.
        played = () if whole.is_provisional else (*lineage(planned.stage), *lineage(*ends))
        attacking = _attacking(played)
        bypassed = any(map(group.track.bypasses, parts(group.defense.plugin)))
        signs = [*["naive"] * (not planned.attack.plugin.adaptive), *["bypassed"] * bypassed]
        match = Match(
            track=group.track.name,
            defense=group.defense.version,
            attack=planned.attack.version,
            seed=group.seed,
            epoch=planned.epoch,
            status="pending",
            flags=list(dict.fromkeys([*signs, *planned.flags])),
            effort=planned.effort,
            held_out_privacy=planned.held_out_privacy,
            stages=[stage.key for stage in lineage(*ends, *whole.tuning_trials, *alone)],
            attack_stages=[stage.key for stage in attacking],
            played=self.info.played,
        )
        failures = [errors[s.key] for s in (*ends[1:2], *ends) if errors.get(s.key)]
        if whole.is_provisional:  # Its search goes on, or has stopped at its last trials.
            failures = [] if whole.awaited else failures[::-1]
        if error := whole.refusal or next(iter(failures), None):
            return replace(match, status="failed", error=error)
        if whole.awaited or not all(stage.key in errors for stage in (*ends, *alone)):
            return match
        measured, price = (planned.stage.stored_values(cache), whole.release.stored_values(cache))
        if measured is None or price is None:
            return replace(match, status="failed", error=_VANISHED)
        if measured.objection:
            return replace(match, status="failed", error=measured.objection)
        stage_results = [
            cache.stage_result(stage.key) for stage in attacking if stage.kind == "attack"
        ]
        flags = list(dict.fromkeys([*match.flags, *measured.flags]))
        control = whole.client_alone and whole.client_alone.stored_values(cache)
        accuracies = _accuracies(price) | (_accuracies(control, "client_alone_") if control else {})
        return replace(
            match,
            status="done",
            scores={**accuracies, **price.costs, **measured.scores},
            samples=measured.samples,
            training=whole.release.train.key,
            score_versions=self.score_versions[match.track],
            flags=planned.effort.settle(flags) if planned.effort else flags,
            guarantee=price.guarantee,
            seconds=sum(stage_result.seconds for stage_result in stage_results if stage_result),
            search=whole.search,
        )


def _gets_more_effort(old: Match, new: Match) -> bool:
    goes_on = new.held_out_privacy is not None and set(old.stages) <= set(new.stages)
    return goes_on and (old.status, new.status) == ("done", "pending")


def _accuracies(price: Price, prefix: str = "") -> dict[str, float]:
    return {prefix + name: getattr(price, name) for name in ("accuracy", "balanced_accuracy")}


def _attacking(stages: Iterable[AnyStage]) -> list[AnyStage]:
    """The stages that run an attack, or descend from one that does."""
    return [
        stage
        for stage in dict.fromkeys(stages)
        if any(ancestor.kind == "attack" for ancestor in lineage(stage))
    ]

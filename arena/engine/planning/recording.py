"""Keeping a board's records in step with the plan."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from arena.api.defense import parts
from arena.engine.planning.admission import admit
from arena.engine.planning.planner import Contest, Plan
from arena.engine.stages.graph import Pairing, Setting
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
        setting: Setting,
        plan: Plan,
        on_match: Callable[[Match, Roster], None],
    ) -> None:
        self.output, self.info, self.plan, self.on_match = output, info, plan, on_match
        self.setting, self.roster = setting, Roster([])
        self.written: dict[str, Match] = {}
        self.waiting: dict[str, list[tuple[Contest, Pairing]]] = defaultdict(list)
        self.score_versions = {
            sheet.name: {column.name: column.version for column in sheet.columns if column.version}
            for sheet in info.sheets
        }

    def begin(self) -> None:
        boards, board, contests = self.output.boards, self.info.id, self._own(self.plan.contests)
        before = boards.roster(board)[0]
        defenses = {contest.defense.version: contest.defense for contest in contests}
        attacks = {attack.version: attack for contest in contests for attack in contest.attacks}
        changed, remarks = admit(before, defenses.values(), attacks.values(), self.info.played)
        boards.write(board, self.info, *changed)
        self.roster = Roster([*before.entries.values(), *changed])
        self.written = {slot: m for slot, m in before.records.items() if not before.was_dropped(m)}
        for remark in remarks:
            notice(remark)
        self._follow(contests, announce=False)

    def settled(self, stage: AnyStage, replanned: Iterable[Contest]) -> None:
        for contest, pairing in self.waiting.pop(stage.key, []):
            if any(pairing is planned for planned in self.plan.contests[contest].pairings):
                self._record(contest, pairing, announce=True)
        self._follow(self._own(replanned), announce=True)

    def _own(self, contests: Iterable[Contest]) -> list[Contest]:
        return [contest for contest in contests if contest.setting is self.setting]

    def _follow(self, contests: Iterable[Contest], announce: bool) -> None:
        for contest in contests:
            for pairing in self.plan.contests[contest].pairings:
                self._record(contest, pairing, announce)
                for stage in self._ends(contest, pairing):
                    if stage.key not in self.plan.errors:
                        self.waiting[stage.key].append((contest, pairing))

    def _record(self, contest: Contest, pairing: Pairing, announce: bool) -> None:
        match = self._match(contest, pairing)
        old = self.written.get(match.slot)
        if old is None or replace(old, played=match.played) != match:
            self.written[match.slot] = match
            self.output.boards.write(self.info.id, match)
            if announce and match.status != "pending":
                self.on_match(match, self.roster)

    def _ends(self, contest: Contest, pairing: Pairing) -> list[AnyStage]:
        lineup = self.plan.contests[contest]
        if lineup.is_provisional:
            return list(lineup.tryouts)
        return [pairing.stage, lineup.release, *pairing.tried]

    def _match(self, contest: Contest, pairing: Pairing) -> Match:
        lineup, errors, cache = self.plan.contests[contest], self.plan.errors, self.output.results
        ends = self._ends(contest, pairing)
        # A search's tryouts belong to the defense, and outlive any attack.
        played = () if lineup.is_provisional else (*lineage(pairing.stage), *lineage(*ends))
        attacking = _attacking(played)
        bypassed = any(map(contest.track.bypasses, parts(contest.defense.plugin)))
        signs = [*["naive"] * (not pairing.attack.plugin.adaptive), *["bypassed"] * bypassed]
        match = Match(
            track=contest.track.name,
            defense=contest.defense.version,
            attack=pairing.attack.version,
            seed=contest.seed,
            epoch=pairing.epoch,
            status="pending",
            flags=list(dict.fromkeys([*signs, *pairing.flags])),
            effort=pairing.effort,
            stages=[stage.key for stage in lineage(*ends, *lineup.tryouts)],
            attack_stages=[stage.key for stage in attacking],
            played=self.info.played,
        )
        failures = [errors[s.key] for s in (*ends[1:2], *ends) if errors.get(s.key)]
        if lineup.is_provisional:  # Its search goes on, or has stopped at its last tryouts.
            failures = [] if lineup.awaited else failures[::-1]
        if error := lineup.refusal or next(iter(failures), None):
            return replace(match, status="failed", error=error)
        if lineup.awaited or not all(stage.key in errors for stage in ends):
            return match
        verdict, price = pairing.stage.stored_values(cache), lineup.release.stored_values(cache)
        if verdict is None or price is None:
            return replace(match, status="failed", error=_VANISHED)
        if verdict.objection:
            return replace(match, status="failed", error=verdict.objection)
        receipts = [cache.receipt(stage.key) for stage in attacking if stage.kind == "attack"]
        flags = list(dict.fromkeys([*match.flags, *verdict.flags]))
        return replace(
            match,
            status="done",
            scores={"accuracy": price.accuracy, **price.costs, **verdict.scores},
            score_versions=self.score_versions[match.track],
            flags=pairing.effort.settle(flags) if pairing.effort else flags,
            guarantee=price.guarantee,
            seconds=sum(receipt.seconds for receipt in receipts if receipt),
            search=lineup.search,
        )


def _attacking(stages: Iterable[AnyStage]) -> list[AnyStage]:
    """Those that run an attack or descend from one that does."""
    return [
        stage
        for stage in dict.fromkeys(stages)
        if any(ancestor.kind == "attack" for ancestor in lineage(stage))
    ]

"""From a roster to ranked boards. The rules are in docs/rules.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from arena.notices import examples, without_passwords
from arena.ranking.commands import replay_advice
from arena.ranking.rows import Row, match_row, problem, standing_row
from arena.ranking.standings import Standing, gather
from arena.ranking.statistics import seeds_tell_apart, shares_tell_apart
from arena.store.output import Output, StoredBoard
from arena.store.records import UNDEFENDED, BoardInfo
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

NEIGHBOURS = 8


@dataclass(frozen=True)
class Board:
    info: BoardInfo
    track: TrackInfo
    standings: list[Standing]
    rows: list[Row]
    """One per standing, in the same order. These are the board's JSON."""
    played: list[Standing]
    """The same standings, with the seeds that others have yet to play too."""
    uninformative: list[str]
    """Attacks that do not beat the controls on the undefended model."""
    unused_seeds: str | None
    """Says which seeds the ranks leave out, if any."""
    undefended_accuracy: float | None

    def too_close(self) -> dict[str, list[str]]:
        """For each entry, those a little below it that it cannot be told from, yet is not tied to.

        Being alike is not transitive, so no set of ranks can show it all.
        """
        ranked = [pair for pair in zip(self.standings, self.rows, strict=True) if pair[1]["rank"]]
        close = {
            upper.name: [
                lower.name
                for lower, other in ranked[place + 1 : place + 1 + NEIGHBOURS]
                if other["status"] == row["status"]
                and other["rank"] != row["rank"]
                and not _tell_apart(upper, lower)
            ]
            for place, (upper, row) in enumerate(ranked)
        }
        return {name: below for name, below in close.items() if below}

    def match_rows(self) -> list[Row]:
        return [
            match_row(standing, match)
            for standing in self.played
            for match in sorted(
                standing.matches,
                key=lambda m: (standing.roster.label(m.attack), m.seed, m.epoch or math.inf),
            )
        ]


def place_of(output: Output) -> list[str]:
    """The arguments by which `arena run` finds this output and its store."""
    store = ["--set", f"store={without_passwords(output.store)}"] if output.store else []
    return [*store, *output.arguments]


def boards_of(played: StoredBoard) -> list[Board]:
    return rank_all(played.info, played.roster, place_of(played.output))


def rank_all(
    info: BoardInfo, roster: Roster, place: Sequence[str] = (), optional: Sequence[str] = ()
) -> list[Board]:
    """A board for each track that has been played. `place` is added to the commands it gives."""
    played = [gather(track, roster, optional) for track in info.tracks]
    return [_rank(info, standings, place) for standings in played if standings]


def _rank(info: BoardInfo, played: list[Standing], place: Sequence[str]) -> Board:
    roster, advice = played[0].roster, partial(replay_advice, info, place)
    attacks = [roster.entries[version] for version, _ in played[0].opponents]
    # A mean over other seeds is another measurement, so all are held to the seeds that all have.
    complete = [standing for standing in played if not problem(standing, info.accuracy_budget)[1]]
    shared = min((standing.seeds for standing in complete), key=len, default=[])
    most = max((len(standing.seeds) for standing in complete), default=0)
    unused = None
    if most > len(shared):
        behind = [standing.entry for standing in complete if len(standing.seeds) < most]
        unused = (
            f"Entries are compared on the seeds that all have played, {len(shared)} of {most}. "
        )
        unused += f"These lack some: {examples([entry.label for entry in behind])}. "
        unused += advice([*behind, *attacks], most)
    held = {s for s in complete if s.seeds != shared}
    whole = {s.on_seeds(shared) if s in held else s: s for s in played}
    control = next((standing for standing in played if standing.name == UNDEFENDED), None)
    compared = next((standing for standing in whole if standing.name == UNDEFENDED), None)
    uninformative = sorted(
        played[0].opponents[opponent]
        for opponent, series in (compared.series if compared else {}).items()
        if opponent[1] is None and not series.beats_controls
    )
    rows = {}
    for standing in whole:
        rows[standing] = row = standing_row(standing, control, info, uninformative)
        if row["status"] == "stale":
            seeds = max(most, len(standing.seeds))
            row["reason"] += f". {advice([standing.entry, *attacks], seeds)}"
    ordered: list[Standing] = []
    for status in ("ranked", "over_budget"):
        group = [standing for standing, row in rows.items() if row["status"] == status]
        for tie in _ties(sorted(group, key=lambda s: (-s.privacy, -(s.accuracy or 0), s.name))):
            for standing in tie:
                rows[standing] |= {"rank": len(ordered) + 1, "tied": len(tie) > 1}
            ordered += tie
    for standing in _pareto_front(ordered):
        rows[standing]["pareto"] = True
    ordered += sorted((s for s in rows if not rows[s]["rank"]), key=lambda s: s.name)
    listed, everything = [rows[s] for s in ordered], [whole[s] for s in ordered]
    plain = compared.accuracy if compared else None
    return Board(info, played[0].track, ordered, listed, everything, uninformative, unused, plain)


def _ties(ordered: Sequence[Standing]) -> list[list[Standing]]:
    """Each entry joins the group above it unless it can be told from any of its members."""
    groups: list[list[Standing]] = []
    for standing in ordered:
        if groups and not any(_tell_apart(member, standing) for member in groups[-1]):
            groups[-1].append(standing)
        else:
            groups.append([standing])
    return groups


def _tell_apart(a: Standing, b: Standing) -> bool:
    if math.isclose(a.privacy, b.privacy, rel_tol=1e-4):  # Mere rounding, as after a rescaling.
        return False
    if trials := a.track.trials:
        tries = [sum(standing.result.values(trials)) for standing in (a, b)]
        if not shares_tell_apart(abs(a.privacy), tries[0], abs(b.privacy), tries[1]):
            return False
    return seeds_tell_apart(a.result.credited, b.result.credited)


def _pareto_front(standings: Sequence[Standing]) -> list[Standing]:
    """Entries that no other matches on both accuracy and privacy while beating on one."""
    front: list[Standing] = []
    for standing in sorted(standings, key=lambda s: (-(s.accuracy or 0), -s.privacy)):
        last = front[-1] if front else None
        twin = last and (last.accuracy, last.privacy) == (standing.accuracy, standing.privacy)
        if last is None or twin or standing.privacy > last.privacy:
            front.append(standing)
    return front

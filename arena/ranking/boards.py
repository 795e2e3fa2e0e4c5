"""This module turns a roster into ranked boards. The rules are in docs/rules.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from arena.notices import examples, without_passwords
from arena.ranking.commands import replay_advice
from arena.ranking.rows import match_rows, problem, standing_row
from arena.ranking.standings import Row, Standing, gather
from arena.ranking.statistics import seeds_tell_apart, shares_tell_apart
from arena.store.output import Output, StoredBoard
from arena.store.records import UNDEFENDED, BoardInfo, Entry
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

NEIGHBOURS = 8


@dataclass(frozen=True)
class Board:
    info: BoardInfo
    track: TrackInfo
    standings: list[Standing]
    """They are in the order of their ranks, and the unranked ones come last."""
    uninformative: list[str]
    """These attacks do not beat the controls on the undefended model."""
    unused_seeds: str | None
    """This note says which seeds the ranks leave out."""
    undefended_accuracy: float | None

    @property
    def rows(self) -> list[Row]:
        return [standing.row for standing in self.standings]

    @property
    def ranked(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.row["rank"]]

    @property
    def undefended_first(self) -> list[Standing]:
        return sorted(self.ranked, key=lambda standing: standing.name != UNDEFENDED)

    @property
    def attacks(self) -> list[Entry]:
        return self.standings[0].attacks

    def match_rows(self) -> list[Row]:
        return [row for standing in self.standings for row in match_rows(standing)]

    def too_close(self) -> dict[str, list[str]]:
        """Name, for each entry, the lower ones that it cannot be told from but is not tied to.

        Being alike is not transitive, so no set of ranks can show it all.
        """
        ranked, close = self.ranked, dict[str, list[str]]()
        for place, upper in enumerate(ranked, start=1):
            for lower in ranked[place : place + NEIGHBOURS]:
                is_rival = lower.row["status"] == upper.row["status"]
                is_tied = lower.row["rank"] == upper.row["rank"]
                if is_rival and not is_tied and not _tell_apart(upper, lower):
                    close.setdefault(upper.name, []).append(lower.name)
        return close


def place_of(output: Output) -> list[str]:
    """Return the arguments by which `arena run` finds this output and its store."""
    store = ["--set", f"store={without_passwords(output.store)}"] if output.store else []
    return [*store, *output.arguments]


def boards_of(played: StoredBoard) -> list[Board]:
    return rank_all(played.info, played.roster, place_of(played.output))


def rank_all(
    info: BoardInfo, roster: Roster, place: Sequence[str] = (), optional: Sequence[str] = ()
) -> list[Board]:
    """Rank each track that has been played. `place` is added to every suggested command."""
    played = [gather(track, roster, optional) for track in info.tracks]
    return [_rank(info, standings, place) for standings in played if standings]


def _rank(info: BoardInfo, played: list[Standing], place: Sequence[str]) -> Board:
    attacks, advice = played[0].attacks, partial(replay_advice, info, place)
    # A mean over other seeds is another measurement, so all are held to the seeds that all have.
    complete = [standing for standing in played if not problem(standing, info.accuracy_budget)[1]]
    shared = min((standing.seeds for standing in complete), key=len, default=[])
    most = max((len(standing.seeds) for standing in complete), default=0)
    unused = None
    if behind := [standing.entry for standing in complete if len(standing.seeds) < most]:
        unused = (
            f"Entries are compared on the seeds that all have played, {len(shared)} of {most}. "
            f"These lack some: {examples([entry.label for entry in behind])}. "
            f"{advice([*behind, *attacks], most)}"
        )
    standings = [s.on_seeds(shared) if s in complete and s.seeds != shared else s for s in played]
    control = next((standing for standing in played if standing.name == UNDEFENDED), None)
    compared = next((standing for standing in standings if standing.name == UNDEFENDED), None)
    uninformative = sorted(
        played[0].opponents[opponent]
        for opponent, results in (compared.results if compared else {}).items()
        if opponent[1] is None and not results.beats_controls
    )
    for standing in standings:
        standing.row.update(standing_row(standing, control, info, uninformative))
        if standing.row["status"] == "stale":
            seeds = max(most, len(standing.seeds))
            standing.row["reason"] += f". {advice([standing.entry, *attacks], seeds)}"
    accuracy = compared.accuracy if compared else None
    return Board(info, played[0].track, _in_rank_order(standings), uninformative, unused, accuracy)


def _in_rank_order(standings: Sequence[Standing]) -> list[Standing]:
    """Write the ranks, the ties and the Pareto front into the rows, and sort the standings."""
    ranked: list[Standing] = []
    for status in ("ranked", "over_budget"):
        group = [standing for standing in standings if standing.row["status"] == status]
        for tie in _ties(sorted(group, key=lambda s: (-s.privacy, -(s.accuracy or 0), s.name))):
            for standing in tie:
                standing.row.update(rank=len(ranked) + 1, tied=len(tie) > 1)
            ranked += tie
    for standing in _pareto_front(ranked):
        standing.row["pareto"] = True
    return ranked + sorted((s for s in standings if not s.row["rank"]), key=lambda s: s.name)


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
    if math.isclose(a.privacy, b.privacy, rel_tol=1e-4):  # A rescaling causes such rounding.
        return False
    if trials := a.track.trials:
        tries = [sum(standing.result.values(trials)) for standing in (a, b)]
        if not shares_tell_apart(abs(a.privacy), tries[0], abs(b.privacy), tries[1]):
            return False
    return seeds_tell_apart(a.result.credited, b.result.credited)


def _pareto_front(standings: Sequence[Standing]) -> list[Standing]:
    """Return the entries that no other beats on accuracy or privacy while matching on both."""
    front: list[Standing] = []
    for standing in sorted(standings, key=lambda s: (-(s.accuracy or 0), -s.privacy)):
        last = front[-1] if front else None
        twin = last and (last.accuracy, last.privacy) == (standing.accuracy, standing.privacy)
        if last is None or twin or standing.privacy > last.privacy:
            front.append(standing)
    return front

"""This module turns a roster into ranked boards. The rules are in docs/rules.md."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from arena.notices import without_passwords
from arena.ranking.commands import replay_advice
from arena.ranking.comparison import compare, contender_of
from arena.ranking.rows import convergence, match_rows, standing_row
from arena.ranking.standings import BALANCED, Row, Standing, gather
from arena.store.output import Output, StoredBoard
from arena.store.records import UNDEFENDED, BoardInfo, Entry
from arena.store.roster import Roster
from arena.store.tracks import RECOVERED, TrackInfo

EVEN = 0.98


@dataclass(frozen=True)
class Board:
    info: BoardInfo
    track: TrackInfo
    standings: list[Standing]
    """They are in the order of their ranks, and the unranked ones come last."""
    uninformative: list[str]
    """These attacks do not beat the controls on the undefended model."""
    undefended: Standing | None

    @property
    def rows(self) -> list[Row]:
        return [standing.row for standing in self.standings]

    @property
    def ranked(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.row["rank"]]

    @property
    def undefended_first(self) -> list[Standing]:
        scored = (standing for standing in self.standings if standing.is_scored)
        return sorted(scored, key=lambda standing: standing.name != UNDEFENDED)

    @property
    def guess(self) -> float | None:
        """This is the ranking score of the best control on the undefended model."""
        return next((standing.result.guess for standing in self.undefended_first), None)

    @property
    def client_alone(self) -> float | None:
        """This is the balanced accuracy without a server, on a track that a server attacks."""
        if self.undefended is None or RECOVERED not in self.track.by_name:
            return None
        return self.undefended.accuracy(f"client_alone_{BALANCED}")

    @property
    def is_uneven(self) -> bool:
        """Tell whether the classes differ so much in size that the two accuracies part."""
        return self.info.evenness < EVEN

    @property
    def accuracies(self) -> list[str]:
        """Tables show these fields. The balanced accuracy sets the price, wherever it differs."""
        return ["accuracy", *[BALANCED] * self.is_uneven]

    @property
    def attacks(self) -> list[Entry]:
        return self.standings[0].attacks

    @property
    def absent(self) -> list[str]:
        """These defenses cannot play here, since the track attacks a training that they lack."""
        entries = self.standings[0].roster.listed("defense") if self.track.needs_training else []
        return sorted(entry.label for entry in entries if entry.trained_elsewhere)

    def match_rows(self) -> list[Row]:
        return [row for standing in self.standings for row in match_rows(standing)]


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


def _rank(info: BoardInfo, standings: list[Standing], place: Sequence[str]) -> Board:
    control = next((standing for standing in standings if standing.name == UNDEFENDED), None)
    tried = control.results if control else {}
    informative = {opponent[0] for opponent in tried if tried[opponent].beats_controls}
    labels = standings[0].opponents
    uninformative = sorted({labels[one] for one in tried if one[0] not in informative})
    is_blind, seeds = bool(tried) and not informative, max(len(s.seeds) for s in standings)
    for standing in standings:
        standing.row.update(standing_row(standing, control, info, is_blind))
        if standing.row["status"] == "stale":
            advice = replay_advice(info, place, [standing.entry, *standing.attacks], seeds)
            standing.row["reason"] += f". {advice}"
    return Board(info, standings[0].track, _in_rank_order(standings), uninformative, control)


def _in_rank_order(standings: Sequence[Standing]) -> list[Standing]:
    """Write the ranks, the ties and the Pareto front into the rows, and sort the standings.

    A rank is one plus the number of entries that are surely better. Any entry within the budgets
    is better than one that is not.
    """
    ranked: list[Standing] = []
    for status in ("ranked", "over_budget"):
        group = [s for s in standings if s.row["status"] == status and s.is_scored]
        if not group:
            continue
        better, are_open = compare(group[0].track.ranking, list(map(contender_of, group)))
        ranks = (len(ranked) + 1 + better.sum(0)).tolist()
        counts = Counter(ranks)
        for standing, rank, is_open in zip(group, ranks, are_open.tolist(), strict=True):
            standing.row.update(rank=rank, tied=counts[rank] > 1)
            standing.row.update(convergence(standing, is_open))
        ranked += sorted(group, key=lambda s: (s.row["rank"], -s.privacy, -s.row[BALANCED], s.name))
    for standing in _pareto_front(ranked):
        standing.row["pareto"] = True
    return ranked + sorted((s for s in standings if not s.row["rank"]), key=lambda s: s.name)


def _pareto_front(standings: Sequence[Standing]) -> list[Standing]:
    """Return the entries that no other beats on accuracy or privacy while matching on both."""
    front: list[Standing] = []
    for standing in sorted(standings, key=lambda s: (-s.row[BALANCED], -s.privacy)):
        last = front[-1] if front else None
        place = standing.row[BALANCED], standing.privacy
        twin = last and (last.row[BALANCED], last.privacy) == place
        if last is None or twin or standing.privacy > last.privacy:
            front.append(standing)
    return front

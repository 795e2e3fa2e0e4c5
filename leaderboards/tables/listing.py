"""One track's rows over one board or several, whole or cut down to what a paper prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from arena.errors import unknown
from arena.leaderboards.tables import wording
from arena.leaderboards.tables.fields import Field, TableRow, fields_of
from arena.ranking.boards import Board
from arena.ranking.rows import Row
from arena.ranking.selection import names
from arena.ranking.studies import described, differences, in_order
from arena.store.records import Entry
from arena.store.tracks import Column

COSTS = ("defense", "cut", "bytes_sent", "client_macs", "training_time")


def column_names(typed: Sequence[str]) -> list[str]:
    return [name for text in typed for name in text.replace(",", " ").split()]


@dataclass(frozen=True)
class Listing:
    boards: Sequence[Board]
    matches: bool = False
    columns: Sequence[str] = ()
    attacks: Sequence[str] = ()
    """Filters for the attacks of the matches."""
    filtered: bool = False
    """Whether the boards were cut down to some defenses, which may then be an ablation."""
    name_boards: bool = False
    """Whether rows name their board even if there is only one."""

    @cached_property
    def _keys(self) -> dict[str, Row]:
        return differences([board.info for board in self.boards])

    @cached_property
    def lines(self) -> list[TableRow]:
        lines = [line for board in in_order(self.boards) for line in self._lines_of(board)]
        return [
            line
            for line in lines
            if not self.attacks or any(line.attack and names(a, line.attack) for a in self.attacks)
        ]

    def _lines_of(self, board: Board) -> Iterator[TableRow]:
        keys = self._keys[board.info.id]
        place = keys | {"board": board.info.id} if self.name_boards or len(self._keys) > 1 else {}
        standings = {standing.name: standing for standing in board.standings}
        entries = board.standings[0].roster.entries.values()
        attacks = {entry.label: entry for entry in entries if entry.role == "attack"}
        for row in board.match_rows() if self.matches else board.rows:
            yield TableRow(place | row, standings[row["defense"]], attacks.get(row["attack"]))

    @cached_property
    def _scores(self) -> list[Column]:
        return list({c.name: c for board in self.boards for c in board.track.columns}.values())

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return fields_of(self.lines, self._scores)

    @property
    def has_columns(self) -> bool:
        return self._fields.keys() >= set(self.columns)

    def _named(self, columns: Sequence[str]) -> dict[str, Field]:
        for name in columns:
            if name not in self._fields:
                raise unknown("column", name, self._fields)
        return {name: self._fields[name] for name in columns}

    def rows(self) -> list[Row]:
        """As JSON has them. Boards with different scores give rows with the same fields."""
        if self.columns:
            fields = self._named(self.columns).items()
            return [{name: field.value(line) for name, field in fields} for line in self.lines]
        every = dict.fromkeys(name for line in self.lines for name in line.row)
        return [every | line.row for line in self.lines]

    def table(self) -> wording.Table:
        fields = self._named(self.columns or self._usual_columns()).values()
        titles = dict.fromkeys(board.info.name for board in self.boards)
        return wording.Table(
            title=f"{', '.join(titles)}: {self.boards[0].track.title.lower()}",
            headings=[field.heading for field in fields],
            numeric=[field.numeric for field in fields],
            cells=[[field.text(line) for field in fields] for line in self.lines],
            notes=self._merged(
                [
                    list(filter(None, [board.info.note])) if self.matches else wording.notes(board)
                    for board in self.boards
                ]
            ),
            warnings=self._merged(list(map(wording.warnings, self.boards))),
        )

    def _merged(self, remarks: Sequence[Sequence[str]]) -> list[str]:
        """Each once. One that only some boards have says which."""
        owners: dict[str, list[str]] = {}
        for board, own in zip(self.boards, remarks, strict=True):
            for text in own:
                owners.setdefault(text, []).append(described(self._keys[board.info.id]))
        return [
            text if len(where) == len(self.boards) else f"With {'; '.join(where)}: {text}"
            for text, where in owners.items()
        ]

    def _usual_columns(self) -> list[str]:
        def known(name: str) -> bool:
            return any(line.row.get(name) is not None for line in self.lines)

        scores = [
            column.name
            for column in self._scores
            if column.shown == "always" or (column.shown == "if_known" and known(column.name))
        ]
        place = [*next(iter(self._keys.values())), *["board"] * known("board")]
        effort = ["budget", "last_gain"] * known("last_gain")
        switches = self._switches([line.standing.entry for line in self.lines]) * self.filtered
        defense = ["family", *(f"parameters.{k}" for k in switches)] if switches else ["defense"]
        if not self.matches:
            tuned = ["chosen"] * any(line.standing.searches for line in self.lines)
            return [
                *place,
                "rank",
                *defense,
                *tuned,
                "accuracy",
                *scores,
                "attack",
                *effort,
                "notes",
            ]
        switches = self._switches([line.attack for line in self.lines if line.attack])
        attack = ["attack_family", *(f"attack.{key}" for key in switches)]
        attack = attack if switches and self.attacks else ["attack"]
        return [*place, *defense, *attack, "seed", "accuracy", *scores, *effort, "seconds", "notes"]

    @staticmethod
    def _switches(entries: Sequence[Entry]) -> list[str]:
        """The parameters that vary, where the entries are one plugin's and a few others."""
        distinct = {entry.version: entry for entry in entries}.values()
        families = [entry.family for entry in distinct]
        repeated = {family for family in families if families.count(family) > 1}
        if len(repeated) != 1:
            return []
        own = [entry.texts for entry in distinct if entry.family in repeated]
        return [key for key in own[0] if len({values.get(key) for values in own}) > 1]


def board_table(board: Board) -> wording.Table:
    return Listing([board]).table()

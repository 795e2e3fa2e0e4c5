"""A listing has one track's rows over one board or several, with the columns asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from arena.errors import unknown
from arena.leaderboards.tables import fields, wording
from arena.leaderboards.tables.finding import sentences
from arena.ranking.boards import Board
from arena.ranking.rows import match_rows
from arena.ranking.selection import by_track, passes
from arena.ranking.standings import BALANCED, Row, Standing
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
    """These filters choose among the attacks of the matches."""
    filtered: bool = False
    """If the boards were cut down to some defenses, those may be an ablation."""
    name_boards: bool = False
    """If set, rows name their board even when there is only one."""

    def per_track(self, track: str | None = None) -> list["Listing"]:
        """Split it by track. Columns belong to tracks, so they choose those that have them."""
        every = [replace(self, boards=own) for own in by_track(self.boards, track)]
        every = [one for one in every if one._lines]
        return [one for one in every if one._fields.keys() >= set(self.columns)] or every

    @cached_property
    def _keys(self) -> dict[str, Row]:
        return differences([board.info for board in self.boards])

    @cached_property
    def _lines(self) -> list[tuple[Row, Standing, Entry | None]]:
        """Each row comes with its defense's standing and its attack."""
        lines = []
        for board in in_order(self.boards):
            is_named = self.name_boards or len(self._keys) > 1
            place = self._keys[board.info.id] | {"board": board.info.id} if is_named else {}
            entries = board.standings[0].roster.entries.values()
            attacks = {entry.label: entry for entry in entries if entry.role == "attack"}
            for standing in board.standings:
                for row in match_rows(standing) if self.matches else [standing.row]:
                    attack = attacks.get(row["attack"])
                    if not self.attacks or (attack and passes(self.attacks, attack)):
                        lines.append((place | row, standing, attack))
        return lines

    @cached_property
    def _values(self) -> list[Row]:
        return [fields.values(*line) for line in self._lines]

    @cached_property
    def _scores(self) -> dict[str, Column]:
        scores = {column.name: column for board in self.boards for column in board.track.columns}
        return scores | wording.ACCURACIES

    @cached_property
    def _fields(self) -> dict[str, str]:
        """Map each name of a column to its field. A parameter also goes by its bare name."""
        every = {name: name for row in self._values for name in row}
        return {name.removeprefix("parameters."): name for name in every} | every

    def _named(self, columns: Sequence[str]) -> dict[str, str]:
        for name in columns:
            if name not in self._fields:
                raise unknown("column", name, self._fields)
        return {name: self._fields[name] for name in columns}

    @property
    def statuses(self) -> list[str]:
        return [row["status"] for row, _, _ in self._lines]

    def rows(self) -> list[Row]:
        """Return the rows for JSON. They all have the same fields, even if their boards differ."""
        if named := self._named(self.columns).items():
            return [{name: row.get(field) for name, field in named} for row in self._values]
        every = dict.fromkeys(name for row, _, _ in self._lines for name in row)
        return [every | row for row, _, _ in self._lines]

    def table(self) -> wording.Table:
        names, scores = self._named(self.columns or self._usual_columns()).values(), self._scores
        titles = dict.fromkeys(board.info.name for board in self.boards)
        is_whole = len(self.boards) == 1 and not (self.matches or self.filtered)
        return wording.Table(
            title=f"{', '.join(titles)}: {self.boards[0].track.title.lower()}",
            headings=[fields.heading(name, scores.get(name)) for name in names],
            numeric=[name in scores or fields.is_numeric(name, self._values) for name in names],
            cells=[
                [fields.text(name, scores.get(name), row, standing) for name in names]
                for row, (_, standing, _) in zip(self._values, self._lines, strict=True)
            ],
            notes=self._merged(
                [board.info.note] if self.matches else wording.notes(board) for board in self.boards
            ),
            warnings=self._merged(map(wording.warnings, self.boards)),
            finding=sentences(self.boards[0]) if is_whole else [],
        )

    def _merged(self, remarks: Iterable[Sequence[str]]) -> list[str]:
        """List each remark once. If only some boards have it, say which."""
        owners: dict[str, list[str]] = {}
        for board, own in zip(self.boards, remarks, strict=True):
            for text in filter(None, own):
                owners.setdefault(text, []).append(described(self._keys[board.info.id]))
        return [
            text if len(where) == len(self.boards) else f"With {'; '.join(where)}: {text}"
            for text, where in owners.items()
        ]

    def _usual_columns(self) -> list[str]:
        def known(name: str) -> bool:
            return any(row.get(name) is not None for row in self._values)

        scores = [
            column.name
            for column in self._scores.values()
            if column.shown == "always" or (column.shown == "if_known" and known(column.name))
        ]
        place = [*next(iter(self._keys.values())), *["board"] * known("board")]
        effort = ["budget", "expected_gain"] * known("last_gain")
        switches = _switches(standing.entry for _, standing, _ in self._lines) * self.filtered
        defense = ["family", *(f"parameters.{k}" for k in switches)] if switches else ["defense"]
        if not self.matches:
            defense += ["chosen"] * any(row["chosen"] for row in self._values)
            scores = [*[BALANCED] * any(board.is_uneven for board in self.boards), *scores]
            effort += ["seeds"] * (len({row["seeds"] for row in self._values if row["rank"]}) > 1)
            return [*place, "rank", *defense, "accuracy", *scores, "attack", *effort, "notes"]
        switches = _switches(attack for _, _, attack in self._lines if attack)
        attack = ["attack_family", *(f"attack.{key}" for key in switches)]
        attack = attack if switches and self.attacks else ["attack"]
        return [*place, *defense, *attack, "seed", "accuracy", *scores, *effort, "seconds", "notes"]


def _switches(entries: Iterable[Entry]) -> list[str]:
    """If exactly one plugin has several of these entries, return its parameters that vary."""
    distinct = {entry.version: entry for entry in entries}.values()
    families = [entry.family for entry in distinct]
    repeated = {family for family in families if families.count(family) > 1}
    if len(repeated) != 1:
        return []
    own = [entry.texts for entry in distinct if entry.family in repeated]
    return [key for key in own[0] if len({values.get(key) for values in own}) > 1]


def board_table(board: Board) -> wording.Table:
    return Listing([board]).table()

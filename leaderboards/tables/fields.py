"""The columns that a table can have: each one's heading, value and text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from arena.leaderboards.tables import wording
from arena.ranking.rows import Row
from arena.ranking.standings import Standing
from arena.ranking.studies import spelt
from arena.store.records import Entry
from arena.store.tracks import Column


@dataclass(frozen=True)
class TableRow:
    """A row of a board or of its matches, and the entries behind it."""

    row: Row
    standing: Standing
    attack: Entry | None

    @property
    def is_match(self) -> bool:
        return "seed" in self.row

    @property
    def has_scores(self) -> bool:
        return self.row["status"] == "done" if self.is_match else bool(self.row["rank"])


@dataclass(frozen=True)
class Field:
    heading: str
    numeric: bool
    value: Callable[[TableRow], Any]
    text: Callable[[TableRow], str]


def plain(name: str, heading: str = "", form: str = "", numeric: bool = True) -> Field:
    """A field of the row, in a format such as "{:,}", or else as it comes."""

    def text(line: TableRow) -> str:
        value = line.row.get(name)
        return "" if value is None else form.format(value) if form else spelt(value)

    return Field(heading or name, numeric, lambda line: line.row.get(name), text)


def score(column: Column) -> Field:
    def text(line: TableRow) -> str:
        known = line.has_scores or (column is wording.ACCURACY and not line.is_match)
        if line.row.get(f"{column.name}_ci") is not None:
            return wording.over_seeds(column, line.standing.by_seed(column.name))
        return wording.number(column, line.row.get(column.name)) * known

    heading = wording.heading(column) or column.name
    return Field(heading, True, lambda line: line.row.get(column.name), text)


def parameter(role: str, key: str) -> Field:
    def own(line: TableRow) -> dict[str, Any]:
        if role == "attack":
            return line.attack.parameters if line.attack else {}
        return dict(line.row["parameters"])

    def text(line: TableRow) -> str:
        values = own(line)
        return "" if key not in values else "none" if values[key] is None else spelt(values[key])

    return Field(key, True, lambda line: own(line).get(key), text)


def _worded(heading: str, text: Callable[[TableRow], str]) -> Field:
    return Field(heading, False, text, text)


def _rank(line: TableRow) -> str:
    return f"{'=' * line.row['tied']}{line.row['rank'] or '–'}"


def _attack(line: TableRow) -> str:
    return wording.attack_name(line.row["attack"], line.row["epoch"])


def _notes(line: TableRow) -> str:
    row = line.row
    if not line.is_match:
        return ", ".join(wording.remarks(row))
    return ", ".join(row["flags"]) if line.has_scores else str(row["error"] or row["status"])


def _chosen(line: TableRow) -> str:
    """The value of each tuned parameter, or its least and greatest over the seeds."""
    cells, searches = [], line.standing.searches
    for key in searches[0].chosen if searches else ():
        values = sorted({search.chosen[key] for search in searches})
        ends = " to ".join(f"{value:g}" for value in dict.fromkeys((values[0], values[-1])))
        cells.append(f"{key.rpartition('.')[2]} {ends}")
    return ", ".join(cells)


_WORDED = {
    "rank": Field("Rank", True, lambda line: line.row["rank"], _rank),
    "defense": plain("defense", "Defense", numeric=False),
    "attack": Field("Attack", False, lambda line: line.row["attack"], _attack),
    "accuracy": score(wording.ACCURACY),
    "points_lost": plain("points_lost", "Points lost ↓", "{:.1f}"),
    "cut": plain("cut", "Cut"),
    "bytes_sent": plain("bytes_sent", "Bytes sent ↓", "{:,}"),
    "client_macs": plain("client_macs", "Client MACs ↓", "{:,}"),
    "training_time": plain("training_time", "Training time ↓", "{:.1f}×"),
    "training_seconds": plain("training_seconds", "Training seconds ↓", "{:.1f}"),
    "budget": plain("budget", "Budget", "{:,.10g}"),
    "last_gain": plain("last_gain", "Last gain", "{:.1%}"),
    "seed": plain("seed", "Seed"),
    "seconds": plain("seconds", "Seconds", "{:.1f}"),
    "board": plain("board", "Board", numeric=False),
}
_DERIVED = {
    "notes": _worded("Notes", _notes),
    "chosen": _worded("Chosen", _chosen),
    "family": _worded("Defense", lambda line: line.standing.entry.family),
    "attack_family": _worded("Attack", lambda line: line.attack.family if line.attack else ""),
}


def fields_of(lines: Sequence[TableRow], columns: Sequence[Column]) -> dict[str, Field]:
    """All that these lines can show, by name."""
    own = {name: plain(name, numeric=numeric) for name, numeric in _in_rows(lines)}
    own |= {name: field for name, field in _WORDED.items() if name in own}
    own |= {column.name: score(column) for column in columns if column.name in own} | _DERIVED
    for line in lines:
        for key in line.row["parameters"]:
            own.setdefault(key, own.setdefault(f"parameters.{key}", parameter("defense", key)))
        for key in line.attack.parameters if line.attack else ():
            own.setdefault(f"attack.{key}", parameter("attack", key))
    return own


def _in_rows(lines: Sequence[TableRow]) -> Iterator[tuple[str, bool]]:
    for name in dict.fromkeys(name for line in lines for name in line.row):
        yield name, any(type(line.row.get(name)) in (int, float) for line in lines)

"""This module gives a table's cells their values and their text, and its columns headings."""

import re

from arena.leaderboards.tables import wording
from arena.ranking.standings import Row, Standing
from arena.ranking.studies import spelt
from arena.store.records import Entry
from arena.store.tracks import Column

_TEXTS = {
    "defense": "Defense",
    "family": "Defense",
    "attack": "Attack",
    "attack_family": "Attack",
    "chosen": "Chosen",
    "notes": "Notes",
    "board": "Board",
}
_NUMBERS = {
    "rank": ("Rank", ""),
    "points_lost": ("Points lost ↓", "{:.1f}"),
    "cut": ("Cut", ""),
    "bytes_sent": ("Bytes sent ↓", "{:,}"),
    "client_macs": ("Client MACs ↓", "{:,}"),
    "training_time": ("Training time ↓", "{:.1f}×"),
    "training_seconds": ("Training seconds ↓", "{:.1f}"),
    "budget": ("Budget", "{:,.10g}"),
    "last_gain": ("Last gain", "{:.1%}"),
    "expected_gain": ("Expected gain", "{:.0%}"),
    "seed": ("Seed", ""),
    "seeds": ("Seeds", ""),
    "seconds": ("Seconds", "{:.1f}"),
}
"""Each has a heading and a format."""
_PARAMETERS = ("parameters.", "attack.")


def values(row: Row, standing: Standing, attack: Entry | None) -> Row:
    """Return all that a table can show of a row of a board or of its matches."""
    return {
        **row,
        "notes": _notes(row),
        "chosen": ", ".join(f"{key} {value}" for key, value in chosen(standing).items()),
        "family": standing.entry.family,
        "attack_family": attack.family if attack else "",
        **{f"parameters.{key}": value for key, value in row["parameters"].items()},
        **{f"attack.{key}": value for key, value in (attack.parameters if attack else {}).items()},
    }


def heading(name: str, score: Column | None) -> str:
    if score:
        return wording.heading(score) or name
    if name.startswith(_PARAMETERS):
        return name.partition(".")[2]
    return _NUMBERS[name][0] if name in _NUMBERS else _TEXTS.get(name, name)


def is_numeric(name: str, rows: list[Row]) -> bool:
    has_number = any(type(row.get(name)) in (int, float) for row in rows)
    return name in _NUMBERS or name.startswith(_PARAMETERS) or has_number


def text(name: str, score: Column | None, row: Row, standing: Standing) -> str:
    value = row.get(name)
    if score and row.get(f"{name}_ci") is not None:
        return wording.over_seeds(score, standing.by_seed(name))
    if score:
        is_known = (
            row["status"] == "done" if "seed" in row else value is not None or standing.is_scored
        )
        return wording.number(score, value) if is_known else ""
    if name == "rank":
        return f"{'=' * row['tied']}{value or '–'}"
    if name == "attack":
        return wording.attack_name(value, row["epoch"])
    if value is None:
        return "none" if name in row and name.startswith(_PARAMETERS) else ""
    form = _NUMBERS[name][1] if name in _NUMBERS else ""
    return form.format(value) if form else spelt(value)


def _notes(row: Row) -> str:
    if "seed" not in row:
        return ", ".join(wording.remarks(row))
    return ", ".join(row["flags"]) if row["status"] == "done" else row["error"] or row["status"]


def chosen(standing: Standing) -> dict[str, str]:
    """Give the value of each tuned parameter, or its least and greatest over the seeds."""
    found, searches = {}, standing.searches
    for key in searches[0].chosen if searches else ():
        tried = sorted({search.chosen[key] for search in searches})
        ends = dict.fromkeys((tried[0], tried[-1]))
        short = key.rpartition(".")[2]
        found[key if short in found else short] = " to ".join(f"{value:g}" for value in ends)
    return found


def tuned_name(standing: Standing) -> str:
    """Write each tuned value into the label, in place of `tune`."""
    name = standing.name
    for key, value in chosen(standing).items():
        field = key.rpartition(".")[2]
        searched = rf"\b{re.escape(field)}=tune(\([^)]*\))?"
        name = re.sub(searched, f"{field}={value}", name, count=1)
    return name

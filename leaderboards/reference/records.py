"""A record holds an entry and its matches in one JSON file, which is committed to a board."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, with_config

from arena.errors import InputError, require
from arena.hashing import digest
from arena.migration.records import upgraded_record
from arena.store.records import Entry, Match, from_json, to_json
from arena.store.tracks import ROW_FIELDS

MAX_BYTES = 2**22
RECORD_FILES = [f"*-{'[0-9a-f]' * 6}.{ending}" for ending in ("json", "py", "*.png")]
"""These patterns match a record's file and the files that it names."""
CONTROL = "control."
"""The names of the controls' pictures start with this."""
# A name may not include a folder, since a record may come from anyone.
FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


@dataclass(frozen=True, kw_only=True)
class RecordedRun:
    """A run holds one defense's matches on one track, as one machine played them."""

    command: str
    hardware: str
    versions: dict[str, str]
    date: str
    picture: FileName | None
    as_undefended: bool = False
    """It is set if the attacks went around the whole defense, and so met the undefended model."""
    matches: Annotated[list[Match], Field(min_length=1)]

    @property
    def track(self) -> str:
        return self.matches[0].track

    @property
    def defense(self) -> str:
        return self.matches[0].defense

    @property
    def seeds(self) -> int:
        return 1 + max(match.seed for match in self.matches)


@dataclass(frozen=True, kw_only=True)
class Document:
    """It keeps a plugin's own words, since the site is built without loading any plugin."""

    source: str
    meanings: dict[str, str]


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True, kw_only=True)
class Record:
    """Its entry is a defense that met the protocol's attacks, or a new attack on the defenses."""

    format: Literal[2] = 2
    reference: str
    board: str
    by: str
    source: FileName | None = None
    """This plugin file lies beside the record. A built-in has none."""
    submitted_from: str | None = None
    """If these figures are a maintainer's replay, this is the submitter's hardware."""
    entry: Entry
    opponents: list[Entry]
    documents: dict[str, Document] = field(default_factory=dict)
    """The keys are the names of plugins."""
    runs: Annotated[list[RecordedRun], Field(min_length=1)]

    @property
    def file(self) -> str:
        return f"{stem_of(self.entry)}.json"

    @property
    def named_files(self) -> list[str]:
        return list(filter(None, [self.source, *(run.picture for run in self.runs)]))

    @property
    def tracks(self) -> set[str]:
        return {run.track for run in self.runs}

    @property
    def keyed_runs(self) -> dict[tuple[str, str], RecordedRun]:
        return {(run.track, run.defense): run for run in self.runs}

    def joined(self, earlier: "Record | None") -> "Record":
        """Add the runs of an earlier record that this one has not played again."""
        if (
            not earlier
            or earlier.board != self.board
            or earlier.entry.version != self.entry.version
        ):
            return self
        runs = earlier.keyed_runs | self.keyed_runs
        opponents = {entry.version: entry for entry in (*earlier.opponents, *self.opponents)}
        met = {v for run in runs.values() for m in run.matches for v in (m.attack, m.defense)}
        kept = [entry for version, entry in opponents.items() if version in met]
        documents = earlier.documents | self.documents
        return replace(self, runs=list(runs.values()), opponents=kept, documents=documents)


def stem_of(entry: Entry) -> str:
    """Every version of a label has the same stem, so a new record replaces the old one."""
    return f"{family_of(entry)}-{digest(entry.role, entry.label)[:6]}"


def family_of(entry: Entry) -> str:
    """Spell the names of its plugins so that they suit a file."""
    return re.sub(r"[^\w+]+", "_", entry.family, flags=re.ASCII).lstrip("+")[:60] or "entry"


def control_picture(track: str, number: int) -> str:
    return f"{CONTROL}{track}.{number}.png"


def leakage_of(match: Match) -> dict[str, Any]:
    """Return the match's scores without the defense's accuracy and costs."""
    return {name: value for name, value in match.scores.items() if name not in ROW_FIELDS}


def portable(match: Match) -> Match:
    """Drop the match's times and stages, which mean nothing on another machine."""
    scores = {name: value for name, value in match.scores.items() if name != "training_seconds"}
    return replace(match, scores=scores, seconds=None, stages=[], attack_stages=[], played=0.0)


def as_bytes(record: object) -> bytes:
    return f"{json.dumps(to_json(record), indent=1, ensure_ascii=False)}\n".encode()


def _require_finite(value: Any, *keys: object) -> None:
    """Python reads NaN and Infinity as JSON, and pydantic lets them into untyped fields."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _require_finite(inner, *keys, key)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{'.'.join(map(str, keys))} is no finite number")


def read_record(path: Path) -> Record:
    require(path.is_file(), f"There is no record at {path}")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over 4 MiB, the limit for a record")
    try:
        _require_finite(content := json.loads(path.read_bytes()))
        record = from_json(Record, upgraded_record(content))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a record: {where} {first['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a record: {error}") from error
    known = {entry.version for entry in (record.entry, *record.opponents)}
    for run in record.runs:
        for match in run.matches:
            is_own = (match.track, match.defense) == (run.track, run.defense)
            require(
                is_own and {match.defense, match.attack} <= known,
                f"{path} has a match that names an entry that it lacks, or is in the wrong run",
            )
            scores = {name: score for name, score in match.scores.items() if score is not None}
            for name in dict.fromkeys(["accuracy", *scores]):
                is_number = type(scores.get(name)) in (int, float)
                require(is_number, f"{path} has a match whose {name} is no finite number")
    return record

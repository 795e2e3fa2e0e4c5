"""The committed record of one entry on a reference board, as a small JSON file."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from arena.errors import InputError, require
from arena.hashing import digest
from arena.store.records import Effort, Entry, Match, Search
from arena.store.sheets import ROW_FIELDS

MAX_BYTES = 2**20
Scores = dict[str, int | FiniteFloat | None]
# No folder in it, since the record may come from anyone.
FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


@dataclass(frozen=True, kw_only=True)
class Result:
    attack: str
    seed: int
    scores: Scores
    flags: list[str] = field(default_factory=list)
    guarantee: str | None = None
    effort: Effort | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """One defense on one track, as one machine played it. Entries are named by their versions."""

    track: str
    defense: str
    command: str
    hardware: str
    versions: dict[str, str]
    date: str
    picture: FileName | None
    searches: list[Search]
    """One for each seed, if the defense was tuned."""
    shared: Scores
    """The scores that all of its results have in common, such as the controls."""
    as_undefended: bool = False
    """Whether its attacks went around the whole defense, and so met the undefended model."""
    results: Annotated[list[Result], Field(min_length=1)]

    def matches(self) -> Iterator[Match]:
        searches = dict(enumerate(self.searches))
        for one in self.results:
            own = Match(track=self.track, defense=self.defense, status="done", **vars(one))
            yield replace(own, scores=self.shared | one.scores, search=searches.get(one.seed))


@dataclass(frozen=True, kw_only=True)
class Record:
    """A defense against the protocol's attacks, or a new attack against recorded defenses."""

    format: Literal[1] = 1
    reference: str
    board: str
    by: str
    source: FileName | None = None
    """Its plugin's file, beside the record. A built-in has none."""
    submitted_from: str | None = None
    """The hardware of the submission that these figures, a maintainer's replay, confirmed."""
    entry: Entry
    opponents: list[Entry]
    runs: Annotated[list[Run], Field(min_length=1)]

    @property
    def file(self) -> str:
        return f"{stem_of(self.entry)}.json"

    def joined(self, earlier: "Record") -> "Record":
        """With the runs of an earlier record that this one has not played again."""
        if (earlier.board, earlier.entry.version) != (self.board, self.entry.version):
            return self
        runs = {(run.track, run.defense): run for run in (*earlier.runs, *self.runs)}
        opponents = {entry.version: entry for entry in (*earlier.opponents, *self.opponents)}
        met = {v for run in runs.values() for m in run.matches() for v in (m.attack, m.defense)}
        kept = [entry for version, entry in opponents.items() if version in met]
        return replace(self, runs=list(runs.values()), opponents=kept)


RECORD_FILES = [f"*-{'[0-9a-f]' * 6}.{ending}" for ending in ("json", "py", "*.png")]
"""The patterns of a record's file and of those that it names."""


def stem_of(entry: Entry) -> str:
    """The same for every version under one label, so a new record takes the old one's place."""
    family = re.sub(r"[^\w+]+", "_", entry.family, flags=re.ASCII).lstrip("+")[:60]
    return f"{family or 'entry'}-{digest(entry.role, entry.label)[:6]}"


def leakage_of(match: Match) -> Scores:
    """Its scores without the defense's accuracy and costs."""
    return {name: value for name, value in match.scores.items() if name not in ROW_FIELDS}


def packed(matches: Sequence[Match]) -> dict[str, Any]:
    """The fields of a `Run` that hold these matches. Times are left out, as they do not repeat."""
    ordered = sorted(matches, key=lambda match: (match.seed, match.attack))
    scores = [
        {
            name: _short(name, value)
            for name, value in m.scores.items()
            if name != "training_seconds"
        }
        for m in ordered
    ]
    shared = {k: v for k, v in scores[0].items() if all((k, v) in own.items() for own in scores)}
    return {
        "searches": list({match.seed: match.search for match in ordered if match.search}.values()),
        "shared": shared,
        "results": [
            Result(
                attack=match.attack,
                seed=match.seed,
                scores={name: value for name, value in own.items() if name not in shared},
                flags=match.flags,
                guarantee=match.guarantee,
                effort=match.effort,
            )
            for match, own in zip(ordered, scores, strict=True)
        ],
    }


def _short(name: str, value: Any) -> Any:
    """Accuracies keep their digits, since the budget's edge is compared exactly."""
    return float(f"{value:.6g}") if isinstance(value, float) and name != "accuracy" else value


def as_text(value: Any, depth: int = 4, indent: str = "") -> str:
    """JSON with a line for each result, so that a change to a record can be reviewed."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    inner = indent + " "
    if isinstance(value, dict):
        deeper = {key: depth - 1 if key in ("runs", "results", "searches") else 0 for key in value}
        deeper |= dict.fromkeys(("opponents", "entry", "sheets"), 1)
        lines = [f"{json.dumps(k)}: {as_text(v, deeper[k], inner)}" for k, v in value.items()]
    else:
        lines = [as_text(item, depth - 1, inner) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def as_bytes(record: Record) -> bytes:
    return f"{as_text(asdict(record))}\n".encode()


def read_record(path: Path) -> Record:
    require(path.is_file(), f"There is no record at {path}")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over 1 MiB, the limit for a record")
    try:
        record = TypeAdapter(Record).validate_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it as UTF-8") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not a record: {where} {first['msg']}") from error
    known = {entry.version for entry in (record.entry, *record.opponents)}
    matches = [match for run in record.runs for match in run.matches()]
    require(
        all(
            {m.defense, m.attack} <= known and m.scores.get("accuracy") is not None for m in matches
        ),
        f"{path} is not a record: a result lacks its accuracy, or names an entry that it lacks",
    )
    return record

"""A reference board's folder: what it is about, its records, and their ranks."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from arena.config.loading import load_protocol, preset_names
from arena.errors import require, unknown
from arena.leaderboards.ranking import Board, rank_all
from arena.leaderboards.reference.records import Record, Run, as_bytes, as_text, read_record
from arena.leaderboards.shelf import write_files
from arena.store.records import UNDEFENDED, BoardInfo, Match, info_from
from arena.store.roster import Roster

OURS = Path(__file__).parent / "boards"
ABOUT, INFO = "about.toml", "board.json"
MAINTAINERS = "inversion-arena"


@dataclass(frozen=True, kw_only=True)
class About:
    title: str
    protocol: str
    """A preset, or a file in the board's folder."""
    summary: str = ""
    order: int = 0
    closed: str = ""
    """Why it takes no submissions."""
    tolerance: dict[str, float] = field(default_factory=dict)
    """How far another processor moves each track's score, as a share, and "accuracy" in points."""


@dataclass(frozen=True)
class Submission:
    """A record with the files that it names."""

    record: Record
    files: Mapping[str, bytes]

    def write(self, folder: Path) -> Path:
        write_files({**self.files, self.record.file: as_bytes(self.record)}, folder)
        return folder / self.record.file


@dataclass(frozen=True)
class Ledger:
    folder: Path
    about: About
    info: BoardInfo | None
    """None until something has been played."""
    records: Sequence[Record]
    unpublished: Mapping[str, bytes] = field(default_factory=dict)
    """The files of the records that are only being tried on it."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def protocol(self) -> str:
        own = self.about.protocol
        return own if own in preset_names() else str(self.folder / own)

    def file(self, name: str) -> bytes | None:
        path = self.folder / name
        return self.unpublished.get(name) or (path.read_bytes() if path.is_file() else None)

    def under(self, file: str) -> Record | None:
        return next((record for record in self.records if record.file == file), None)

    def of_role(self, role: str) -> list[Record]:
        return [record for record in self.records if record.entry.role == role]

    def with_entries(self, submissions: Iterable[Submission], info: BoardInfo) -> "Ledger":
        records, files = {record.file: record for record in self.records}, dict(self.unpublished)
        for one in submissions:
            earlier = records.get(one.record.file)
            records[one.record.file] = one.record.joined(earlier) if earlier else one.record
            files |= one.files
        return replace(self, info=info, records=list(records.values()), unpublished=files)

    def publish(self, submissions: Sequence[Submission], info: BoardInfo) -> list[Path]:
        for one in submissions:
            earlier = self.under(one.record.file)
            require(
                earlier is None or earlier.by == one.record.by,
                f"{one.record.entry.label} is on the board by {earlier and earlier.by}; rename it",
            )
        joined = self.with_entries(submissions, info)
        local: dict[str, Any] = {"arguments": [], "plugins": [], "plugin_files": [], "versions": {}}
        nowhere = replace(info, folder="", played=0.0, **local)
        write_files({INFO: f"{as_text(asdict(nowhere))}\n".encode()}, self.folder)
        return [
            replace(one, record=joined.under(one.record.file) or one.record).write(self.folder)
            for one in submissions
        ]

    @cached_property
    def boards(self) -> list[Board]:
        """A submitted attack counts wherever it was played, and is not missed elsewhere."""
        if self.info is None:
            return []
        entries = [entry for record in self.records for entry in record.opponents]
        entries += [record.entry for record in self.records]
        optional = {record.entry.version for record in self.of_role("attack")}
        return rank_all(self.info, Roster(entries, self._matches()), optional=optional)

    def _matches(self) -> Iterator[Match]:
        own = [m for one in self.of_role("defense") for run in one.runs for m in run.matches()]
        yield from own
        priced = {(match.track, match.defense, match.seed): match for match in own}
        for match in (m for one in self.of_role("attack") for r in one.runs for m in r.matches()):
            # The price stays that of the defense's own record, whichever machine attacked it.
            if home := priced.get((match.track, match.defense, match.seed)):
                scores = match.scores | {"accuracy": home.scores["accuracy"]}
                yield replace(match, scores=scores, search=home.search)

    def origin(self, match: Match) -> tuple[Record, Run]:
        return next(
            (record, run)
            for record in self.records
            for run in record.runs
            if run.track == match.track and any(own.slot == match.slot for own in run.matches())
        )

    def unplayed(self, board: Board | None = None) -> list[str]:
        """The defenses of the protocol or the records that this track, or every track, lacks."""
        wanted = [UNDEFENDED, *load_protocol(self.protocol).defenses]
        wanted += [record.entry.label for record in self.of_role("defense")]
        played = {s.name for one in ([board] if board else self.boards) for s in one.standings}
        return [label for label in dict.fromkeys(wanted) if label not in played]


def _read(folder: Path) -> Ledger:
    about = About(**tomllib.loads((folder / ABOUT).read_text(encoding="utf-8")))
    info = info_from(json.loads(path.read_bytes())) if (path := folder / INFO).is_file() else None
    records = [read_record(path) for path in sorted(folder.glob("*.json")) if path.name != INFO]
    for record in records:
        require(
            info is not None and record.board == info.id,
            f"{folder / record.file} was played on another board, {record.board}; play it again",
        )
    return Ledger(folder, about, info, records)


def ledgers(folder: str | Path | None = None) -> list[Ledger]:
    home = Path(folder or OURS).expanduser().absolute()
    found = [_read(path.parent) for path in home.glob(f"*/{ABOUT}")]
    require(bool(found), f"{home} holds no reference board: no folder in it has an {ABOUT}")
    return sorted(found, key=lambda ledger: (ledger.about.order, ledger.name))


def ledger_called(name: str, folder: str | Path | None = None) -> Ledger:
    found = {ledger.name: ledger for ledger in ledgers(folder)}
    if name not in found:
        raise unknown("reference board", name, found)
    return found[name]

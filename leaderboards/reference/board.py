"""This module reads a reference board's folder, and ranks its records."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, with_config

from arena.engine.protocol.loading import load_protocol, preset_names
from arena.errors import InputError, require, unknown
from arena.leaderboards.reference.records import (
    CONTROL,
    Record,
    RecordedRun,
    control_picture,
    leakage_of,
    read_record,
)
from arena.migration.records import upgraded_board
from arena.ranking.boards import Board, rank_all
from arena.store.folder import Folder
from arena.store.records import UNDEFENDED, BoardInfo, Match, from_json
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

OURS = Path(__file__).parent / "boards"
ABOUT, INFO = "about.toml", "board.json"
MAINTAINERS = "inversion-arena"


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class About:
    title: str
    protocol: str
    """It names a preset, or a file in the board's folder."""
    summary: str = ""
    data: str = ""
    """It says how to get the images."""
    cost: str = ""
    """It says how long a submission takes."""
    pictures: bool | None = None
    """True publishes them. False keeps no picture and no class's name. Else the protocol rules."""
    order: int = 0
    closed: str = ""
    """If it is set, it says why the board takes no submissions."""
    tolerance: dict[str, float] = field(default_factory=dict)
    """Another processor may move a track's score by this share, and "accuracy" by these points."""


@dataclass(frozen=True)
class ReferenceBoard:
    folder: Path
    about: About
    info: BoardInfo | None
    """It is None until something has been played."""
    records: Sequence[Record]
    unpublished: Mapping[str, bytes] = field(default_factory=dict)
    """These files belong to records that are only being tried on the board."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def page(self) -> str:
        return f"{self.name}.html"

    @property
    def protocol(self) -> str:
        own = self.about.protocol
        return own if own in preset_names() else str(self.folder / own)

    @property
    def shares_pictures(self) -> bool:
        return self.info is not None and self.info.pictures_may_leave

    def file(self, name: str) -> bytes | None:
        path = self.folder / name
        return self.unpublished.get(name) or (path.read_bytes() if path.is_file() else None)

    def picture(self, track: TrackInfo, match: Match, names: Sequence[str]) -> bytes | None:
        """Records keep only the first gallery."""
        first = track.galleries[0]
        once = enumerate(first.once)
        files = {tuple(figure.pictures): control_picture(track.name, n) for n, figure in once}
        files[tuple(first.each)] = self.results[match.slot][2].picture or ""
        return self.file(files.get(tuple(names), ""))

    def record_in(self, file: str) -> Record | None:
        return next((record for record in self.records if record.file == file), None)

    def of_role(self, role: str) -> list[Record]:
        return [record for record in self.records if record.entry.role == role]

    def require_fitting(self, record: Record, path: Path) -> None:
        if self.info is None or record.board != self.info.id:
            other = f"board {record.board}, which is not that of {self.name}"
            raise InputError(f"{path} was played on {other}")
        ranking = {track.name: track.ranks_by for track in self.info.tracks}
        for match in (match for run in record.runs for match in run.matches):
            require(
                match.scores.get(ranking.get(match.track, "")) is not None,
                f"{path} has a result without the score that ranks the {match.track!r} track",
            )

    def require_free(self, role: str, label: str, version: str, by: str) -> None:
        """A label belongs to its first holder, and an entry has one label however it is spelt."""
        for record in self.of_role(role) if label != UNDEFENDED else ():
            held = record.entry
            require(
                held.label != label or record.by == by,
                f"{label} is on the board by {record.by}; rename it",
            )
            require(
                held.version != version or held.label == label,
                f"{label} is on the board already, as {held.label}",
            )

    def cells(self) -> dict[tuple[str, str, str], str]:
        """Name every result that counts, by its track and the versions of its two entries."""
        return {
            (s.track.name, s.entry.version, met[0]): f"{s.opponents[met]} against {s.name}"
            for board in self.boards
            for s in board.standings
            for met in s.results
        }

    def writable(self, force: bool) -> Folder:
        """The files that the records name count as the arena's, even if they came through git."""
        known = [INFO, *(path.name for path in self.folder.glob(f"{CONTROL}*.png"))]
        known += [name for record in self.records for name in (record.file, *record.named_files)]
        return Folder(self.folder, force, not self.shares_pictures, known)

    @cached_property
    def boards(self) -> list[Board]:
        """A submitted attack counts wherever it was played, and is not missed elsewhere."""
        if self.info is None:
            return []
        # After an attack's code has changed, the version that the undefended model met is current.
        entries = [
            replace(attack, played=float(record.entry.label == UNDEFENDED))
            for record in sorted(self.of_role("defense"), key=lambda r: r.entry.label == UNDEFENDED)
            for attack in record.opponents
        ]
        entries += [record.entry for record in self.records]
        first_come = sorted(self.of_role("attack"), key=lambda r: min(run.date for run in r.runs))
        optional = [record.entry.version for record in first_come]
        matches = [match for match, _, _ in self.results.values()]
        return rank_all(self.info, Roster(entries, matches), optional=optional)

    @cached_property
    def results(self) -> dict[str, tuple[Match, Record, RecordedRun]]:
        """Map each slot to its match, and to the record and run that its leakage comes from."""
        found = {
            match.slot: (match, record, run)
            for record in self.records
            for run in record.runs
            for match in run.matches
        }
        prices = {
            (match.track, match.defense, match.seed): match
            for match, record, _ in found.values()
            if record.entry.role == "defense"
        }
        plain = next((r.entry.version for r in self.records if r.entry.label == UNDEFENDED), "")
        results = {}
        for slot, (match, record, run) in found.items():
            if not (home := prices.get((match.track, match.defense, match.seed))):
                continue
            # Otherwise a processor's rounding could rank a useless defense above none.
            if run.as_undefended and (twin := found.get(replace(match, defense=plain).slot)):
                undefended, record, run = twin
                leakage = match.scores | leakage_of(undefended)
                match = replace(match, scores=leakage, samples=undefended.samples)
            # The price stays that of the defense's own record, whichever machine attacked it.
            price = home.scores.keys() & {"accuracy", "balanced_accuracy"}
            scores = match.scores | {name: home.scores[name] for name in price}
            results[slot] = replace(match, scores=scores, search=home.search), record, run
        return results

    def unplayed(self, board: Board | None = None) -> list[str]:
        """List the known defenses that have not played this track or, without one, any track."""
        wanted = [UNDEFENDED, *load_protocol(self.protocol).defenses]
        wanted += [record.entry.label for record in self.of_role("defense")]
        played = {s.name for one in ([board] if board else self.boards) for s in one.standings}
        return [label for label in dict.fromkeys(wanted) if label not in played]


def _read(folder: Path) -> ReferenceBoard:
    try:
        text = (folder / ABOUT).read_text(encoding="utf-8-sig")
        about = TypeAdapter(About).validate_python(tomllib.loads(text))
        path = folder / INFO
        described = path.is_file() and upgraded_board(json.loads(path.read_bytes()))
        info = from_json(BoardInfo, described) if described else None
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"Cannot read {ABOUT} or {INFO} in {folder}: {error}") from error
    records = [read_record(path) for path in sorted(folder.glob("*.json")) if path.name != INFO]
    reference = ReferenceBoard(folder, about, info, records)
    for record in records:
        reference.require_fitting(record, folder / record.file)
    return reference


def load_references(folder: str | Path | None = None) -> list[ReferenceBoard]:
    home = Path(folder or OURS).expanduser().absolute()
    found = [_read(path.parent) for path in home.glob(f"*/{ABOUT}")]
    require(bool(found), f"{home} holds no reference board: no folder in it has an {ABOUT}")
    return sorted(found, key=lambda reference: (reference.about.order, reference.name))


def load_reference(name: str, folder: str | Path | None = None) -> ReferenceBoard:
    found = {reference.name: reference for reference in load_references(folder)}
    if name not in found:
        raise unknown("reference board", name, found)
    return found[name]

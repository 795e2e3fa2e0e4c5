"""This module checks newly played records against a reference board's, and publishes them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arena.errors import InputError, require
from arena.leaderboards.reference.board import INFO, MAINTAINERS, ReferenceBoard, load_reference
from arena.leaderboards.reference.records import CONTROL, Record, RecordedRun, as_bytes, read_record
from arena.leaderboards.tables.wording import ACCURACY, number, one_line
from arena.notices import examples, notice
from arena.ranking.standings import BALANCED, Standing, gather
from arena.store.folder import Files, Folder
from arena.store.records import UNDEFENDED, BoardInfo
from arena.store.roster import Roster


def read_submitted(path: Path, folder: str | None) -> tuple[ReferenceBoard, Record]:
    """Read a stranger's record and its board, and refuse it before any of its code runs."""
    record = read_record(path)
    reference = load_reference(record.reference, folder)
    require(not reference.about.closed, reference.about.closed)
    reference.require_fitting(record, path)
    require(record.entry.label != UNDEFENDED, "The undefended model is no submission")
    require(record.by != MAINTAINERS, f"A submission is not by {MAINTAINERS}; play it with --by")
    return reference, record


@dataclass(frozen=True)
class Submission:
    """It holds the records that one command played, and the files that they name."""

    reference: ReferenceBoard
    info: BoardInfo
    control: Record
    """The undefended model always plays too, as a check on the machine."""
    records: Sequence[Record]
    files: Files
    claimed: Record | None = None
    """If this is a replay, it must agree with this record."""

    def _new_control(self) -> list[Record]:
        """Return the undefended model's runs that have a track or a seed which the board lacks."""
        recorded = self.reference.record_in(self.control.file)
        seeds = {run.track: run.seeds for run in recorded.runs} if recorded else {}
        runs = [run for run in self.control.runs if run.seeds > seeds.get(run.track, 0)]
        return [replace(self.control, runs=runs)] if runs else []

    def on_board(self) -> ReferenceBoard:
        """Return the board as it would be with these records."""
        records = {record.file: record for record in self.reference.records}
        for one in (*self._new_control(), *self.records):
            records[one.file] = one.joined(records.get(one.file))
        every = list(records.values())
        return replace(self.reference, info=self.info, records=every, unpublished=self.files)

    def write(self, folder: Folder) -> Iterator[Path]:
        """A record that is in the folder already keeps the runs that were not played again."""
        for record in self.records:
            names = record.named_files
            if record.file == self.control.file:
                names += [name for name in self.files if name.startswith(CONTROL)]
            path, whole = folder.path / record.file, record
            with suppress(InputError):
                whole = record.joined(read_record(path))
            folder.write({name: self.files[name] for name in names} | {path.name: as_bytes(whole)})
            yield path

    def publish(self, force: bool, renew: bool = False) -> list[Path]:
        """The undefended model's runs are written only where they add seeds, or to `renew` it."""
        control = [self.control] if renew else self._new_control()
        whole = replace(self, records=[*control, *self.records])
        outdated = whole._outdated()
        local: dict[str, Any] = {"arguments": [], "plugins": [], "plugin_files": [], "versions": {}}
        folder = replace(self.reference, info=self.info).writable(force)
        folder.write({INFO: as_bytes(replace(self.info, folder="", played=0.0, **local))})
        paths = list(whole.write(folder))
        if outdated:
            notice(f"Results of an earlier version no longer count; play them again: {outdated}")
        return paths

    def _outdated(self) -> str:
        """Name the results that these records would end. Only a change of code may end any."""
        before, after = self.reference.cells(), self.on_board()
        standings = [standing for board in after.boards for standing in board.standings]
        current = {entry.version for one in standings for entry in (one.entry, *one.attacks)}
        lost = sorted(before.keys() - after.cells().keys())
        unchanged = [before[cell] for cell in lost if current >= set(cell[1:])]
        require(
            not unchanged,
            f"These results lack the new seeds, and would no longer count: {examples(unchanged)}. "
            "Play as many seeds as they have, or more on every track that they count on",
        )
        return examples(list(dict.fromkeys(before[cell] for cell in lost)))

    def mismatches(self) -> Iterator[str]:
        """Say where the scores differ from those on record by more than processors explain."""
        if recorded := self.reference.record_in(self.control.file):
            yield from map(one_line, self._differences(recorded, self.control))
        if self.claimed:
            yield from map(one_line, self._differences(self.claimed, self.records[0]))
            if self.claimed.keyed_runs.keys() != self.records[0].keyed_runs.keys():
                yield "An entry that it met has been replaced; it must be played again"

    def _differences(self, recorded: Record, replayed: Record) -> Iterator[str]:
        tolerance = self.reference.about.tolerance
        points = tolerance.get("accuracy", 0)
        for key, run in replayed.keyed_runs.items():
            if (before := recorded.keyed_runs.get(key)) is None:
                continue
            seeds = min(before.seeds, run.seeds)
            old, new = self._standing(recorded, before, seeds), self._standing(replayed, run, seeds)
            assert new is not None
            place = f"{new.name} on the {run.track} track"
            if old is None or (old.seeds, set(old.opponents)) != (new.seeds, set(new.opponents)):
                yield f"{place}: the record has other seeds, or other versions of the attacks"
                continue
            margin = tolerance.get(run.track, 0) * max(abs(old.score), abs(new.score))
            for column, was, now, allowed in (
                (new.track.ranking, old.score, new.score, margin),
                (ACCURACY, old.accuracy(BALANCED) or 0, new.accuracy(BALANCED) or 0, points / 100),
            ):
                if abs(now - was) > allowed + 1e-9:
                    yield (
                        f"{place}: {column.heading} is {number(column, now)} here and "
                        f"{number(column, was)} in the record ({before.hardware}), where "
                        f"processors explain {number(column, allowed)}"
                    )

    def _standing(self, record: Record, run: RecordedRun, seeds: int) -> Standing | None:
        """Return None if the run lacks a seed of an attack."""
        (track,) = (track for track in self.info.tracks if track.name == run.track)
        roster = Roster(
            [*record.opponents, record.entry], [m for m in run.matches if m.seed < seeds]
        )
        return next((s for s in gather(track, roster) if not s.missing), None)

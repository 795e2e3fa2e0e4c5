"""Boards in the store: one record per protocol, and one per entry and match played under it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from arena.store import format_1
from arena.store.records import BoardInfo, Entry, Match, info_from, match_from
from arena.store.roster import Roster
from arena.store.volume import Volume


def roster_from(entries: Iterable[dict[str, Any]], matches: list[dict[str, Any]]) -> Roster:
    """From records of any format."""
    old_entries, old_matches = format_1.upgraded_matches(filter(format_1.is_old_match, matches))
    return Roster(
        [*old_entries, *(Entry(**value) for value in entries)],
        [*old_matches, *(match_from(v) for v in matches if not format_1.is_old_match(v))],
    )


class Boards:
    def __init__(self, volume: Volume, folder: str = "boards") -> None:
        self.volume, self.folder = volume, folder

    def ids(self) -> list[str]:
        return sorted({name.split("/")[1] for name in self.volume.listing(self.folder)})

    def info(self, board: str) -> BoardInfo | None:
        value = self.volume.read_json(f"{self.folder}/{board}/board.json")
        if value is None:
            return None
        return info_from(value) if "sheets" in value else format_1.upgraded_info(value)

    def infos(self) -> list[BoardInfo]:
        """Of every board, the one last played last."""
        return sorted(filter(None, map(self.info, self.ids())), key=lambda info: info.played)

    def write_info(self, info: BoardInfo) -> None:
        self.volume.write_json(f"{self.folder}/{info.id}/board.json", asdict(info))

    def write_entries(self, board: str, roster: Roster, changed: Iterable[Entry]) -> None:
        """Also writes any entries of the roster that only format 1's matches describe."""
        stored = self.volume.listing(f"{self.folder}/{board}/entries")

        def name(entry: Entry) -> str:
            return f"{self.folder}/{board}/entries/{entry.version}.json"

        inferred = [entry for entry in roster.entries.values() if name(entry) not in stored]
        for entry in {entry.version: entry for entry in (*inferred, *changed)}.values():
            self.volume.write_json(name(entry), asdict(entry))

    def write_match(self, board: str, match: Match) -> None:
        self.volume.write_json(f"{self.folder}/{board}/matches/{match.slot}.json", asdict(match))

    def roster(self, board: str) -> tuple[Roster, list[str]]:
        """All that is on record, and the names of the records that are damaged."""
        # Matches first: their entries were written before them.
        matches, entries = (
            self._read(f"{self.folder}/{board}/{kind}") for kind in ("matches", "entries")
        )
        damaged = [name for name, value in (entries | matches).items() if value is None]
        found = roster_from(filter(None, entries.values()), list(filter(None, matches.values())))
        return found, damaged

    def _read(self, folder: str) -> dict[str, Any]:
        names = [name for name in self.volume.listing(folder) if name.endswith(".json")]
        return {name: self.volume.read_json(name) for name in names}

"""Boards in the store: one record per protocol, and one per entry and match played under it."""

from collections.abc import Iterable
from typing import Any

from arena.migration.records import upgraded, upgraded_board
from arena.store.records import BoardInfo, Entry, Match, from_json, to_json
from arena.store.roster import Roster
from arena.store.volume import Volume


def roster_from(entries: Iterable[Any], matches: Iterable[Any]) -> Roster:
    """From records as JSON, of any format."""
    entries, matches = upgraded(entries, matches)
    return Roster([from_json(Entry, e) for e in entries], [from_json(Match, m) for m in matches])


class Boards:
    def __init__(self, volume: Volume) -> None:
        self.volume = volume

    def ids(self) -> list[str]:
        return sorted({name.split("/")[1] for name in self.volume.listing("boards")})

    def info(self, board: str) -> BoardInfo | None:
        value = self.volume.read_json(f"boards/{board}/board.json")
        return None if value is None else from_json(BoardInfo, upgraded_board(value))

    def infos(self) -> list[BoardInfo]:
        """The records of all boards, in the order in which they were last played."""
        return sorted(filter(None, map(self.info, self.ids())), key=lambda info: info.played)

    def write(self, board: str, *records: BoardInfo | Entry | Match) -> None:
        for record in records:
            match record:
                case Entry():
                    name = f"entries/{record.version}"
                case Match():
                    name = f"matches/{record.slot}"
                case _:
                    name = "board"
            self.volume.write_json(f"boards/{board}/{name}.json", to_json(record))

    def roster(self, board: str) -> tuple[Roster, list[str]]:
        """All that is on record, and the names of the records that are damaged."""
        # The matches are read first, since their entries were written before them.
        matches, entries = (self._read(board, kind) for kind in ("matches", "entries"))
        damaged = [name for name, value in (entries | matches).items() if value is None]
        return roster_from(filter(None, entries.values()), filter(None, matches.values())), damaged

    def _read(self, board: str, kind: str) -> dict[str, Any]:
        names = self.volume.listing(f"boards/{board}/{kind}")
        return {name: self.volume.read_json(name) for name in names if name.endswith(".json")}

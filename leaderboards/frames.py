"""Boards in Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from arena.errors import require, unknown
from arena.leaderboards.ranking import Board, boards_of
from arena.store.output import DEFAULT_OUT, Played, last_played

if TYPE_CHECKING:
    import pandas


def choose(boards: Sequence[Board], track: str | None) -> Board:
    """The named track's board, or else the first that was played."""
    require(bool(boards), "The board has no entries; use arena run")
    by_name = {board.sheet.name: board for board in boards}
    if track is not None and track not in by_name:
        raise unknown("track on this board:", track, by_name)
    return by_name[track] if track else boards[0]


class Results:
    """Every entry played under one protocol. Columns are those of `arena board --format json`."""

    def __init__(self, played: Played) -> None:
        self._boards = boards_of(played)

    def board(self, track: str | None = None) -> "pandas.DataFrame":
        """One row per defense, ranked. Without `track`, the first that was played."""
        import pandas

        rows = choose(self._boards, track).rows
        return pandas.DataFrame(rows).astype({"rank": "Int64", "epoch": "Int64"})

    def matches(self, track: str | None = None) -> "pandas.DataFrame":
        """One row per defense, attack and seed."""
        import pandas

        return pandas.DataFrame(choose(self._boards, track).match_rows()).astype({"epoch": "Int64"})


def results(out: str | Path = DEFAULT_OUT) -> Results:
    """The boards of the protocol that was last run with this output folder."""
    return Results(last_played(out))

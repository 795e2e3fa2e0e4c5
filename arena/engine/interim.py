"""This module shows the rows that are complete while a tournament is still running."""

import time
from dataclasses import replace

from rich.console import Console

from arena.engine.planning.recording import Recorder
from arena.leaderboards.tables.formats import print_table
from arena.leaderboards.tables.listing import Listing
from arena.ranking.boards import Board, rank_all
from arena.store.records import UNDEFENDED
from arena.store.roster import Roster

PAUSE_SECONDS, MOST_ROWS = 30, 12


class InterimTables:
    """The first table comes as soon as one defense is ranked. A pause separates the later ones."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.due, self.seen = recorder, 0.0, 0
        self.shown: dict[str, int] = {}
        """For each track, this many rows were ranked when it was last shown."""

    def show(self, console: Console) -> None:
        recorder = self.recorder
        if recorder.finished == self.seen or time.monotonic() < self.due:
            return
        self.seen = recorder.finished
        roster = Roster(recorder.roster.entries.values(), recorder.written.values())
        for board in rank_all(recorder.info, roster):
            is_news = self.shown.get(board.track.name, 0) < len(board.ranked)
            if is_news and any(standing.name != UNDEFENDED for standing in board.ranked):
                self.shown[board.track.name] = len(board.ranked)
                self._print(board, console)
        if self.shown:
            self.due = time.monotonic() + PAUSE_SECONDS

    def _print(self, board: Board, console: Console) -> None:
        table = Listing([replace(board, standings=board.ranked[:MOST_ROWS])]).table()
        where = ", ".join(filter(None, [table.title, self.recorder.resolved.variant]))
        title = f"So far, with {len(board.ranked)} of {len(board.standings)} entries. {where}"
        print_table(replace(table, title=title, notes=[], warnings=[], finding=[]), console)

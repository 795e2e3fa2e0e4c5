"""This module sends results to MLflow and to the reports, and never holds up a tournament."""

import queue
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Self

from filelock import FileLock

from arena.leaderboards.mlflow.board_runs import BoardRuns, clear_unplayed
from arena.leaderboards.mlflow.database import DATABASE, LOCK
from arena.leaderboards.mlflow.match_runs import MatchRuns
from arena.leaderboards.mlflow.tracking import Tracking
from arena.leaderboards.pages.report import Report
from arena.leaderboards.pages.saving import claim_reports, save_reports
from arena.notices import notice, without_passwords
from arena.ranking.boards import rank_all
from arena.store.output import Output, StoredBoard
from arena.store.records import BoardInfo, Match
from arena.store.roster import Roster


class Publisher:
    """A thread logs the matches as they finish. The boards are logged at the end."""

    def __init__(self, output: Output) -> None:
        self.output, self.tracking = output, Tracking(output.folder)
        self.links: dict[tuple[str, str], str] = {}
        """Each board and track has a link to its page in MLflow."""
        self._matches: dict[str, MatchRuns] = {}
        self._queue: queue.SimpleQueue[tuple[BoardInfo, Match, Roster] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._log_queued, daemon=True)
        self._stopping = False
        self._reports: dict[str, Report] = {}

    def claim(self, tracks: Mapping[str, Collection[str]]) -> None:
        """Refuse if a user's file is in the way. `tracks` has those of each board to play."""
        claim_reports(self.output, tracks)
        self.output.prepare(self.tracking.files)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop(patience=3)

    def _stop(self, patience: float | None) -> None:
        self._stopping = True
        self._queue.put(None)
        self._thread.join(patience)

    def log(self, info: BoardInfo, match: Match, roster: Roster) -> None:
        self._queue.put((info, match, roster))

    def _runs(self, info: BoardInfo) -> MatchRuns:
        if info.id not in self._matches:
            self._matches[info.id] = MatchRuns(self.tracking, info, self.output.results)
        return self._matches[info.id]

    def _log_queued(self) -> None:
        while (item := self._queue.get()) and not self._stopping:
            if not self._attempt(partial(self._log_now, *item), "The tournament goes on"):
                return

    def _log_now(self, info: BoardInfo, match: Match, roster: Roster) -> None:
        self._runs(info).log(match, roster)

    def _attempt(self, work: Callable[[], None], reassurance: str) -> bool:
        try:
            with FileLock(self.output.folder / LOCK):  # Two runs may share the folder.
                work()
        except Exception as error:
            where = self.tracking.named_uri or self.output.folder / DATABASE
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            notice(
                without_passwords(f"Cannot log to MLflow at {where}: {reason}\n")
                + f"{reassurance}, and the next run fills MLflow in."
            )
            return False
        return True

    def finish(self, run: Sequence[StoredBoard], also: Sequence[StoredBoard] = ()) -> None:
        """Write the reports, and bring MLflow up to date with the store."""
        if self._thread.is_alive():
            self._stop(patience=None)
        self.claim({played.info.id: () for played in run})
        self._reports = save_reports(run)
        boards = {one.info.id: one for one in (*run, *also)}
        self._attempt(partial(self._sync_all, boards), "The results are safe in the store")

    def _sync_all(self, boards: Mapping[str, StoredBoard]) -> None:
        """The folder's own database also gets the boards that it lacks, unlike a team's server."""
        for played in boards.values():
            self.links |= self._sync(played)
        if self.tracking.named_uri is None:
            known = self.tracking.experiments()
            for board, report in self._reports.items():
                if f"{board}-{report.boards[0].track.name}" not in known:
                    self._sync(StoredBoard.read(self.output, report.boards[0].info))

    def _sync(self, played: StoredBoard) -> dict[tuple[str, str], str]:
        matches, info = self._runs(played.info), played.info
        boards = rank_all(info, matches.sync(played.roster))
        clear_unplayed(self.tracking, info, boards)
        if not boards:
            return {}
        report, saved = Report(boards, self.output.results), self._reports.get(info.id)
        report = saved if saved and saved.edition == report.edition else report
        tracks = [BoardRuns(board, matches, boards) for board in boards]
        for runs in tracks:
            runs.sync(report, tracks)
        return {(info.id, runs.board.track.name): runs.link for runs in tracks}

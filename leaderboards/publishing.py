"""Sending results to MLflow and to the report, without ever holding up a tournament."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Self

from filelock import FileLock

from arena.hashing import digest
from arena.leaderboards.board_runs import BoardRuns
from arena.leaderboards.match_runs import MatchRuns
from arena.leaderboards.ranking import boards_of, rank_all
from arena.leaderboards.report import build_report, edition, save_report, saved_report
from arena.leaderboards.tracking import DATABASE, Tracking
from arena.notices import notice, without_passwords
from arena.store.output import Output, Played
from arena.store.records import BoardInfo, Match
from arena.store.roster import Roster


class Publisher:
    """Logs matches from a thread as they finish, and the boards at the end."""

    def __init__(self, output: Output, info: BoardInfo) -> None:
        self.output, self.info = output, info
        self.tracking = Tracking(output.folder)
        self.links: dict[str, str] = {}
        self._queue: queue.SimpleQueue[tuple[Match, Roster] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._log_queued, daemon=True)
        self._stopping = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop(patience=3)

    def _stop(self, patience: float | None) -> None:
        self._stopping = True
        self._queue.put(None)
        self._thread.join(patience)

    def log(self, match: Match, roster: Roster) -> None:
        self._queue.put((match, roster))

    @functools.cached_property
    def _matches(self) -> MatchRuns:
        return MatchRuns(self.tracking, self.info, self.output.results)

    def _log_queued(self) -> None:
        while (item := self._queue.get()) and not self._stopping:
            if not self._attempt(functools.partial(self._log_now, *item), "The tournament goes on"):
                return

    def _log_now(self, match: Match, roster: Roster) -> None:
        self._matches.log(match, roster)

    def _attempt(self, work: Callable[[], None], reassurance: str) -> bool:
        try:
            with FileLock(self.output.folder / "mlflow.lock"):  # Two runs may share the folder.
                work()
        except Exception as error:
            where = self.tracking.named_uri or self.output.folder / DATABASE
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            mend = "" if self.tracking.named_uri else " If the file is damaged, delete it."
            notice(
                without_passwords(f"Cannot log to MLflow at {where}: {reason}\n")
                + f"{reassurance}, and the next run fills MLflow in.{mend}"
            )
            return False
        return True

    def finish(self, played: Played) -> None:
        """Write the report, and bring MLflow level with the store."""
        if self._thread.is_alive():
            self._stop(patience=None)
        if boards := boards_of(played):
            save_report(boards, self.output)
        self._attempt(functools.partial(self._sync, played), "The results are safe in the store")

    def _sync(self, played: Played) -> None:
        matches = self._matches
        boards = rank_all(played.info, matches.sync(played.roster))

        @functools.cache
        def report() -> dict[str, bytes]:
            if self.tracking.named_uri is None and (saved := saved_report(boards, self.output)):
                return saved
            return build_report(boards, self.output.results if matches.pictures_allowed else None)

        for board in boards:
            runs = BoardRuns(board, matches)
            runs.sync(digest(edition(boards), matches.pictures_allowed), report)
            self.links[board.sheet.name] = runs.link

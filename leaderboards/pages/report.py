"""A report shows one protocol's boards, or several protocols side by side."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from arena import __version__
from arena.hashing import digest
from arena.leaderboards.pages.pictures import stored_picture
from arena.leaderboards.pages.render import Page, pictures_beside
from arena.leaderboards.pages.sections import board_section, study_section
from arena.leaderboards.tables import explaining
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_table
from arena.notices import examples
from arena.ranking.boards import Board
from arena.ranking.selection import by_track
from arena.ranking.studies import described, differences, in_order
from arena.store.cache import StageCache
from arena.store.folder import Files

REPORT = "report.html"
_FIGURES = ("trade-off", "epochs", "curves", "pictures", "across-*")


def file_patterns(tracks: Iterable[str]) -> list[str]:
    """These patterns match all that a report on these tracks may write."""
    patterns = [REPORT, f"{pictures_beside(REPORT)}/*"]
    for track in tracks:
        patterns += [f"plots/{track}-{figure}.pdf" for figure in _FIGURES]
        for kind in ("csv", "tex"):
            patterns += [f"tables/{track}.{kind}", f"tables/{track}-boards.{kind}"]
    return patterns


@dataclass
class Report:
    """Its plots are drawn once, however often it is saved."""

    boards: Sequence[Board]
    results: StageCache | None = None
    """Without it, the report has no pictures."""
    like: Listing | None = None
    """If it is given, tables are cut down as it is, and the page embeds its downloads."""
    compares: bool = False
    """If it is set, the report puts protocols side by side and links to their own reports."""

    def __post_init__(self) -> None:
        shared = self.boards[0].info.pictures_may_leave
        self._page = Page(REPORT, shared, downloads=None if self.like else "")

    @cached_property
    def edition(self) -> str:
        """This hash changes whenever the report's content does."""
        standings = [standing for board in self.boards for standing in board.standings]
        matches = [sorted(match.slot for match in s.matches) for s in standings]
        infos = [asdict(replace(board.info, played=0)) for board in self.boards]
        return digest(__version__, infos, matches, [[b.rows, b.match_rows()] for b in self.boards])

    def files(self, reports: str | None = None) -> Files:
        """`reports` is the folder of every board's report, seen from this page."""
        template = "overview.html" if self.compares else "report.html"
        return self._page.render(template, reports=reports, **self._values)

    @cached_property
    def _values(self) -> dict[str, Any]:
        boards, info = self.boards, self.boards[0].info
        if self.compares:
            keys = differences([board.info for board in boards])
            infos = {board.info.id: board.info for board in in_order(boards)}.values()
            names = ", ".join(dict.fromkeys(one.name for one in infos))
            varied = examples(list(dict.fromkeys(key for own in keys.values() for key in own)))
            return {
                "title": f"{names}, by {varied}" if varied else names,
                "sections": [study_section(self._page, self._listing(b)) for b in by_track(boards)],
                "boards": [(one, described(keys[one.id])) for one in infos],
            }
        pictures = partial(stored_picture, self.results)
        return {
            "info": info,
            "sections": [board_section(self._page, self._listing([b]), pictures) for b in boards],
            "threats": len(boards) > 1 and threat_table(boards, info.id),
            "settings": explaining.settings(boards),
            "reproduction": explaining.reproduction(boards),
        }

    def _listing(self, boards: Sequence[Board]) -> Listing:
        return replace(self.like or Listing([]), boards=boards)

"""Keeping the output folder's reports: one for each board, one over all, and the last run's."""

import re
from collections.abc import Sequence
from pathlib import Path

from arena.leaderboards.pages.report import REPORT, Files, build_overview, build_report, edition
from arena.ranking.boards import Board, boards_of
from arena.store.atomic import replacing
from arena.store.output import Output, Played

REPORTS = "reports"
_LINK_PLACE = b"<nav></nav>"
_FIGURES = ("trade-off", "epochs", "curves", "pictures", "across-*")


def _link(folder: str) -> bytes:
    return f'<nav><a href="{folder}/{REPORT}">All boards in this folder</a></nav>'.encode()


def _figures(folder: Path) -> list[Path]:
    """Those of its files that a report wrote, and not the user."""
    page = (
        (folder / REPORT).read_text(encoding="utf-8", errors="replace")
        if (folder / REPORT).is_file()
        else ""
    )
    tables = [folder / name for name in re.findall(r'href="(tables/[\w-]+\.\w+)"', page)]
    plots = [path for name in _FIGURES for path in folder.glob(f"plots/*-{name}.pdf")]
    return plots + [path for path in tables if path.is_file()]


def _name(file: Path) -> str:
    return f"{file.parent.name}/{file.name}"


def _saved(boards: Sequence[Board], folder: Path) -> Files:
    """The folder's files, if they show these very boards."""
    path = folder / REPORT
    page = path.read_bytes() if path.is_file() else b""
    if edition(boards).encode() not in page or not page.endswith(b"</html>"):
        return {}
    return {_name(file): file.read_bytes() for file in _figures(folder)} | {REPORT: page}


def saved_report(boards: Sequence[Board], output: Output) -> Files:
    files = _saved(boards, output.folder / REPORTS / boards[0].info.id)
    return files and files | {REPORT: files[REPORT].replace(_link(".."), _LINK_PLACE)}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != content:
            with replacing(folder / name) as draft:
                draft.write_bytes(content)


def _put(files: Files, folder: Path, link: bytes = _LINK_PLACE) -> None:
    for old in _figures(folder):  # Another protocol's plots must not pass for this one's.
        if _name(old) not in files:
            old.unlink(missing_ok=True)
    write_files(files | {REPORT: files[REPORT].replace(_LINK_PLACE, link)}, folder)


def save_reports(run: Sequence[Played]) -> None:
    output, shelf = run[0].output, run[0].output.folder / REPORTS
    every = {played.info.id: boards_of(played) for played in run[-1].with_neighbours()}
    every = {board: tracks for board, tracks in every.items() if tracks}
    ours = [played.info.id for played in run if played.info.id in every]
    for board, tracks in every.items():
        files = saved_report(tracks, output) or build_report(tracks, output.results)
        _put(files, shelf / board, _link(".."))
        if ours == [board]:
            _put(files, output.folder, _link(REPORTS) if len(every) > 1 else _LINK_PLACE)
    if boards := [board for tracks in every.values() for board in tracks]:
        _put(_saved(boards, shelf) or build_overview(boards, "."), shelf)
    if len(ours) > 1:
        boards = [board for one in ours for board in every[one]]
        _put(_saved(boards, output.folder) or build_overview(boards, REPORTS), output.folder)

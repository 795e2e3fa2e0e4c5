"""The HTML reports of one protocol's boards and of several protocols', with figures as PDF."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from arena.hashing import digest
from arena.leaderboards.pages.galleries import as_pdf, galleries
from arena.leaderboards.pages.pictures import data_uri, png_uri
from arena.leaderboards.pages.render import render
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.formats import as_csv, as_latex
from arena.leaderboards.tables.listing import COSTS, Listing
from arena.leaderboards.tables.threats import threat_table
from arena.ranking.boards import Board
from arena.ranking.selection import by_track
from arena.ranking.standings import Opponent, Series, Standing
from arena.ranking.studies import described, differences, in_order
from arena.store.cache import StageCache

REPORT = "report.html"
Files = dict[str, bytes]


def edition(boards: Sequence[Board]) -> str:
    """A hash of what a report would show, to skip drawing it again."""
    matches = [sorted(m.slot for s in board.played for m in s.matches) for board in boards]
    rows = [[board.rows, board.match_rows()] for board in boards]
    return digest([asdict(replace(board.info, played=0)) for board in boards], matches, rows)


def _inline(plot: Mapping[str, bytes]) -> dict[str, str]:
    return {kind: data_uri(plot[kind], "image/svg+xml") for kind in ("svg", "phone")}


def _downloads(stem: str, listing: Listing, pdfs: Mapping[str, bytes]) -> Files:
    return {f"plots/{name}.pdf": pdf for name, pdf in pdfs.items()} | {
        f"tables/{stem}.csv": as_csv(listing.rows()).encode(),
        f"tables/{stem}.tex": as_latex(listing.table()).encode(),
    }


def _links(files: Files, folder: str | None) -> dict[str, str]:
    """`folder` is where the files lie, seen from the page. With None, the page carries them."""
    return {
        Path(name).name: data_uri(content, "application/octet-stream")
        if folder is None
        else quote(folder + name)
        for name, content in files.items()
    }


def section_of(
    board: Board, listing: Listing, pdfs: Mapping[str, bytes], folder: str | None
) -> tuple[dict[str, Any], Files]:
    """What a page says of one track, and the files that it offers, `pdfs` among them."""
    from arena.leaderboards.pages.plots import plots  # matplotlib is slow to import.

    drawn, track, table = plots(board), board.sheet.name, listing.table()
    pdfs = {**{name: plot["pdf"] for name, plot in drawn.items()}, **pdfs}
    files = _downloads(track, listing, {f"{track}-{name}": pdf for name, pdf in pdfs.items()})
    costs = [name for name in COSTS if any(row[name] is not None for row in board.rows)]
    return {
        "board": board,
        "finding": explaining.finding(board),
        "table": table,
        "glossary": list(explaining.glossary(board, table)),
        "entries": explaining.entries(board),
        "links": _links(files, folder),
        "costs": "bytes_sent" in costs and Listing([board], columns=costs).table(),
        "plots": {name: _inline(plot) for name, plot in drawn.items()},
        "matrix": _matrix(board),
    }, files


def build_report(
    boards: Sequence[Board], results: StageCache | None, like: Listing | None = None
) -> Files:
    """One protocol's page, figures and tables. Without `results` they hold no picture.

    With `like`, tables are cut down as it is, and the page needs no file beside it.
    """
    files: Files = {}
    sections = []
    for board in boards:
        hung = list(galleries(board, results)) if results else []
        section, own = section_of(
            board,
            replace(like or Listing([]), boards=[board]),
            {"pictures": as_pdf(hung[0])} if hung else {},
            folder=None if like else "",
        )
        files |= own
        pictures = [(one, [png_uri(*images) for _, *images in one.figures]) for one in hung]
        sections.append(section | {"galleries": results and pictures})
    info = boards[0].info
    page = render(
        "report.html",
        info=info,
        edition=edition(boards),
        sections=sections,
        threats=len(boards) > 1 and threat_table(boards, info.id),
        settings=explaining.settings(boards),
        reproduction=explaining.reproduction(boards),
    )
    return files | {REPORT: page.encode()}


def build_overview(
    boards: Sequence[Board], reports: str | None, like: Listing | None = None
) -> Files:
    """Several protocols side by side. `reports` is the folder of their own, seen from this page."""
    from arena.leaderboards.pages.study_plots import study_plots

    files: Files = {}
    sections = []
    for own in by_track(boards):
        drawn, listing = list(study_plots(own)), replace(like or Listing(own), boards=own)
        pdfs = {plot.name: plot.files["pdf"] for plot in drawn}
        files |= (offered := _downloads(f"{own[0].sheet.name}-boards", listing, pdfs))
        sections.append(
            {
                "sheet": own[0].sheet,
                "table": listing.table(),
                "links": _links(offered, None if like else ""),
                "glossary": list(explaining.glossary(own[0], listing.table())),
                "statuses": [line.row["status"] for line in listing.lines],
                "plots": [(plot, _inline(plot.files)) for plot in drawn],
            }
        )
    keys = differences([board.info for board in boards])
    infos = {board.info.id: board.info for board in in_order(boards)}.values()
    page = render(
        "overview.html",
        edition=edition(boards),
        sections=sections,
        boards=[(info, described(keys[info.id])) for info in infos],
        reports=reports,
    )
    return files | {REPORT: page.encode()}


def _leak(series: Series) -> float:
    """From 0 for a guess to 1 for a perfect attack."""
    sheet = series.sheet
    score = series.mean(sheet.ranks_by) or 0.0
    if sheet.ranking.digits is None:
        return score if sheet.ranking.private == "lower" else 1 - score
    guess = series.mean(sheet.controls[0]) if sheet.controls else None
    if guess is None or min(score, guess) < 0 or max(score, guess) == 0:
        return 0
    leaks = series.privacy < sheet.ranking.privacy(guess)
    return leaks * float(1 - (min(score, guess) / max(score, guess)) ** 0.5)


def _matrix(board: Board) -> dict[str, Any]:
    opponents = board.standings[0].opponents

    def cell(standing: Standing, opponent: Opponent) -> dict[str, Any]:
        if (series := standing.series.get(opponent)) is None:
            own = [m for m in standing.counted if (m.attack, m.epoch) == opponent]
            text = "stale" if opponent in standing.outdated else "not played"
            failed = any(match.status == "failed" for match in own)
            return {"text": "failed" if failed else text, "leak": 0, "strongest": False}
        return {
            "text": wording.number(board.sheet.ranking, series.mean(board.sheet.ranks_by)),
            "leak": round(_leak(series), 2),
            "strongest": not standing.missing and opponent == standing.strongest,
        }

    return {
        "attacks": [wording.attack_name(name, epoch) for (_, epoch), name in opponents.items()],
        "rows": [(s.name, [cell(s, opponent) for opponent in opponents]) for s in board.standings],
    }

"""What a page says of one track. Reports and the reference boards' site are made of these."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arena.leaderboards.pages.galleries import PictureSource, as_pdf, galleries
from arena.leaderboards.pages.render import Page, data_uri
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.formats import as_csv, as_latex
from arena.leaderboards.tables.listing import COSTS, Listing
from arena.notices import without_paths
from arena.ranking.boards import Board
from arena.ranking.standings import AttackResults, Opponent, Standing


def board_section(page: Page, listing: Listing, pictures: PictureSource) -> dict[str, Any]:
    """The values for the `board_section` macro. The listing is of one board."""
    from arena.leaderboards.pages.plots import plots  # matplotlib is slow to import.

    (board,), table = listing.boards, listing.table()
    track, drawn, filled = board.track.name, plots(board), list(galleries(board, pictures))
    links = downloads(page, track, listing, {f"{track}-{n}": plot for n, plot in drawn.items()})
    for gallery in filled[:1]:
        name = f"{track}-pictures.pdf"
        links[name] = page.offer(f"plots/{name}", as_pdf(gallery), is_picture=True)
    costs = [name for name in COSTS if any(row[name] is not None for row in board.rows)]
    return {
        "board": board,
        "finding": explaining.finding(board),
        "table": table,
        "glossary": list(explaining.glossary(board, table)),
        "entries": explaining.entries(board),
        "links": links,
        "costs": "bytes_sent" in costs and Listing([board], columns=costs).table(),
        "plots": {name: inline(plot) for name, plot in drawn.items()},
        "matrix": _matrix(board),
        "galleries": [(one, [page.picture(png) for _, png in one.figures]) for one in filled],
    }


def inline(plot: Mapping[str, bytes]) -> dict[str, str]:
    return {kind: data_uri(plot[kind], "image/svg+xml") for kind in ("svg", "phone")}


def downloads(
    page: Page, stem: str, listing: Listing, plots: Mapping[str, Mapping[str, bytes]]
) -> dict[str, str]:
    """The links to a table and its plots, by the files' names."""
    files = {f"plots/{name}.pdf": plot["pdf"] for name, plot in plots.items()}
    texts = {"csv": as_csv(listing.rows()), "tex": as_latex(listing.table())}
    files |= {f"tables/{stem}.{kind}": without_paths(text).encode() for kind, text in texts.items()}
    return {Path(name).name: page.offer(name, content) for name, content in files.items()}


def _leak(series: AttackResults) -> float:
    """From 0 for a guess to 1 for a perfect attack."""
    track = series.track
    score = series.mean(track.ranks_by) or 0.0
    if track.ranking.digits is None:
        return score if track.ranking.private == "lower" else 1 - score
    guess = series.mean(track.controls[0]) if track.controls else None
    if guess is None or min(score, guess) < 0 or max(score, guess) == 0:
        return 0
    leaks = series.privacy < track.ranking.privacy(guess)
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
            "text": wording.number(board.track.ranking, series.mean(board.track.ranks_by)),
            "leak": round(_leak(series), 2),
            "strongest": not standing.missing and opponent == standing.strongest,
        }

    return {
        "attacks": [wording.attack_name(name, epoch) for (_, epoch), name in opponents.items()],
        "rows": [(s.name, [cell(s, opponent) for opponent in opponents]) for s in board.standings],
    }

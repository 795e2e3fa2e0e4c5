"""A section shows one track. Reports and the reference boards' site are made of sections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arena.leaderboards.pages.galleries import MAX_PICTURED, PictureSource, as_pdf, galleries
from arena.leaderboards.pages.render import Page, data_uri
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.finding import finding
from arena.leaderboards.tables.formats import as_csv, as_latex
from arena.leaderboards.tables.listing import COSTS, Listing
from arena.notices import without_paths
from arena.ranking.boards import Board
from arena.ranking.standings import AttackResults, Opponent, Standing


def board_section(page: Page, listing: Listing, pictures: PictureSource) -> dict[str, Any]:
    """Return the values for the `board_section` macro. The listing must have one board."""
    from arena.leaderboards.pages.plots import plots  # matplotlib is slow to import.

    (board,), table = listing.boards, listing.table()
    track, drawn, filled = board.track.name, plots(board), list(galleries(board, pictures))
    links = _downloads(page, track, listing, {f"{track}-{n}": plot for n, plot in drawn.items()})
    for gallery, figures in filled[:1]:
        name = f"{track}-pictures.pdf"
        links[name] = page.offer(f"plots/{name}", as_pdf(gallery, figures), is_picture=True)
    costs = [name for name in COSTS if any(row[name] is not None for row in board.rows)]
    return {
        "board": board,
        "finding": finding(board),
        "table": table,
        "glossary": list(explaining.glossary(board, table)),
        "links": links,
        "costs": "bytes_sent" in costs and Listing([board], columns=costs).table(),
        "plots": {name: _inline(plot) for name, plot in drawn.items()},
        "matrix": _matrix(board),
        "galleries": [(one, [(f, page.picture(png)) for f, png in own]) for one, own in filled],
        "unpictured": max(0, len(board.undefended_first) - MAX_PICTURED),
    }


def study_section(page: Page, listing: Listing) -> dict[str, Any]:
    """Return the values that show one track over several boards."""
    from arena.leaderboards.pages.study_plots import study_plots

    board, table, drawn = listing.boards[0], listing.table(), list(study_plots(listing.boards))
    plots = {name: plot for name, _, _, plot in drawn}
    return {
        "track": board.track,
        "table": table,
        "links": _downloads(page, f"{board.track.name}-boards", listing, plots),
        "glossary": list(explaining.glossary(board, table)),
        "statuses": listing.statuses,
        "plots": [(key, caption, _inline(plot)) for _, key, caption, plot in drawn],
    }


def _inline(plot: Mapping[str, bytes]) -> dict[str, str]:
    return {kind: data_uri(plot[kind], "image/svg+xml") for kind in ("svg", "phone")}


def _downloads(
    page: Page, stem: str, listing: Listing, plots: Mapping[str, Mapping[str, bytes]]
) -> dict[str, str]:
    """Offer a table and its plots, and return their links by file name."""
    files = {f"plots/{name}.pdf": plot["pdf"] for name, plot in plots.items()}
    texts = {"csv": as_csv(listing.rows()), "tex": as_latex(listing.table())}
    files |= {f"tables/{stem}.{kind}": without_paths(text).encode() for kind, text in texts.items()}
    return {Path(name).name: page.offer(name, content) for name, content in files.items()}


def _leak(results: AttackResults) -> float:
    """Grade a leak from 0 for a guess to 1 for a perfect attack."""
    track = results.track
    score = results.mean(track.ranks_by) or 0.0
    if track.ranking.digits is None:
        return score if track.ranking.private == "lower" else 1 - score
    guess = results.guess
    if guess is None or min(score, guess) < 0 or max(score, guess) == 0:
        return 0
    leaks = results.privacy < track.ranking.privacy(guess)
    return leaks * float(1 - (min(score, guess) / max(score, guess)) ** 0.5)


def _matrix(board: Board) -> dict[str, Any]:
    opponents = board.standings[0].opponents

    def cell(standing: Standing, opponent: Opponent) -> dict[str, Any]:
        if (results := standing.results.get(opponent)) is None:
            own = [m for m in standing.counted if (m.attack, m.epoch) == opponent]
            text = "stale" if opponent in standing.outdated else "not played"
            failed = any(match.status == "failed" for match in own)
            return {"text": "failed" if failed else text, "leak": 0, "strongest": False}
        return {
            "text": wording.number(board.track.ranking, results.mean(board.track.ranks_by)),
            "leak": round(_leak(results), 2),
            "strongest": not standing.missing and opponent == standing.strongest,
        }

    dated = {attack for attack, epoch in opponents if epoch}
    return {
        "attacks": [
            wording.attack_name(name, epoch) + ", earlier" * (attack in dated and not epoch)
            for (attack, epoch), name in opponents.items()
        ],
        "rows": [(s.name, [cell(s, opponent) for opponent in opponents]) for s in board.standings],
    }

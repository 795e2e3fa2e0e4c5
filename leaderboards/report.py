"""The HTML report of a protocol's boards, and its plots as PDF."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from arena.hashing import digest
from arena.leaderboards import wording
from arena.leaderboards.pages import render
from arena.leaderboards.pictures import arranged, data_uri, pictures_of, png_uri
from arena.leaderboards.ranking import Board
from arena.leaderboards.standings import Opponent, Series, Standing
from arena.store.atomic import replacing
from arena.store.cache import StageCache
from arena.store.output import Output
from arena.store.records import UNDEFENDED
from arena.store.sheets import Figure

REPORT = "report.html"
MAX_PICTURED = 30


def edition(boards: Sequence[Board]) -> str:
    """A hash of what a report would show, to skip drawing it again."""
    matches = [sorted(m.slot for s in board.played for m in s.matches) for board in boards]
    rows = [[board.rows, board.match_rows()] for board in boards]
    return digest(asdict(replace(boards[0].info, played=0)), matches, rows)


def build_report(boards: Sequence[Board], results: StageCache | None) -> dict[str, bytes]:
    """The report's files by name. Without `results` it holds no picture."""
    from arena.leaderboards.plots import plots  # matplotlib is slow to import.

    files: dict[str, bytes] = {}
    sections = []
    for board in boards:
        drawn = plots(board)
        files |= {f"plots/{board.sheet.name}-{name}.pdf": p["pdf"] for name, p in drawn.items()}
        sections.append(
            {
                "board": board,
                "table": wording.board_table(board),
                "plots": {
                    name: {kind: data_uri(plot[kind], "image/svg+xml") for kind in ("svg", "phone")}
                    for name, plot in drawn.items()
                },
                "matrix": _matrix(board),
                "galleries": list(_galleries(board, results)) if results else None,
            }
        )
    info = boards[0].info
    unplayed = {sheet.name for sheet in info.sheets} - {board.sheet.name for board in boards}
    page = render(
        "report.html",
        info=info,
        edition=edition(boards),
        sections=sections,
        settings=list(_flattened(info.protocol, {"root", *unplayed})),
        command=wording.command(boards),
    )
    return files | {REPORT: page.encode()}


def _saved_plots(output: Output) -> list[Path]:
    return [
        p
        for plot in ("trade-off", "epochs", "curves")
        for p in output.folder.glob(f"plots/*-{plot}.pdf")
    ]


def saved_report(boards: Sequence[Board], output: Output) -> dict[str, bytes]:
    """The files in the output folder, if they show these very boards."""
    path = output.folder / REPORT
    page = path.read_bytes() if path.is_file() else b""
    if edition(boards).encode() not in page or not page.endswith(b"</html>"):
        return {}
    return {f"plots/{plot.name}": plot.read_bytes() for plot in _saved_plots(output)} | {
        REPORT: page
    }


def save_report(boards: Sequence[Board], output: Output) -> None:
    if saved_report(boards, output):
        return
    files = build_report(boards, output.results)
    for old in _saved_plots(output):  # Another protocol's plots must not pass for this one's.
        old.unlink(missing_ok=True)
    for name, content in files.items():
        with replacing(output.folder / name) as draft:
            draft.write_bytes(content)


def _flattened(
    table: Mapping[str, Any], hidden: Container[str], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if value in (None, "", [], {}) or key in hidden:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, hidden, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)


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


def _galleries(board: Board, results: StageCache) -> Iterator[dict[str, Any]]:
    """The strongest attack's pictures for the first seed: the undefended model, then by rank."""
    sheet = board.sheet
    ranked = [(s, row) for s, row in zip(board.standings, board.rows, strict=True) if row["rank"]]
    ranked.sort(key=lambda pair: pair[0].name != UNDEFENDED)
    shown = [(row, pictures_of(s.result.matches[0], results)) for s, row in ranked[:MAX_PICTURED]]
    shown = [(row, pictures) for row, pictures in shown if pictures]
    for gallery in sheet.galleries if shown else ():
        figures = [(figure, shown[0][1]) for figure in gallery.once]
        for row, pictures in shown:
            attack = wording.attack_name(row["attack"], row["epoch"])
            caption = f"{attack}, {wording.number(sheet.ranking, row[sheet.ranks_by])}"
            figures.append((Figure(gallery.each, row["defense"], caption), pictures))
        drawn = [
            (figure, rows)
            for figure, pictures in figures
            if (rows := arranged(pictures, figure.pictures)) is not None
        ]
        if drawn:
            classes = board.info.class_names[: len(drawn[0][1])] if gallery.by_class else []
            yield {
                "gallery": gallery,
                "classes": classes,
                "figures": [(figure, png_uri(rows)) for figure, rows in drawn],
            }

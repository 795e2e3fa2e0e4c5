"""The reference boards as static pages, which need no server."""

import glob
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from arena.hashing import digest
from arena.leaderboards.pages.render import Page, pictures_beside
from arena.leaderboards.pages.sections import board_section
from arena.leaderboards.reference.records import Record, as_bytes
from arena.leaderboards.reference.reference_board import MAINTAINERS, ReferenceBoard
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_table
from arena.notices import examples
from arena.ranking.boards import Board
from arena.store.folder import Files
from arena.store.records import Match
from arena.store.tracks import TrackInfo

INDEX = "index.html"


def control_picture(track: str, number: int) -> str:
    return f"control.{track}.{number}.png"


def table_of(
    reference_board: ReferenceBoard, board: Board, columns: Sequence[str] = ()
) -> wording.Table:
    """With who holds each row's best known attack, and what has not been played."""
    table = Listing([board], columns=columns).table()
    track = board.track_info.name
    machines = {
        run.hardware for _, _, run in reference_board.results.values() if run.track == track
    }
    if len(machines) > 1 and (tolerance := reference_board.about.tolerance.get(track)):
        table.notes.append(
            f"These records come from {len(machines)} kinds of processor, between which a score "
            f"may move by {tolerance:.0%}."
        )
    if unplayed := reference_board.unplayed(board):
        table.notes.append(f"Not played on this track: {examples(unplayed, len(unplayed))}.")
    if "Attack" not in table.headings:
        return table
    place = table.headings.index("Attack") + 1
    table.headings.insert(place, "Attack by")
    table.numeric.insert(place, False)
    for standing, row, cells in zip(board.standings, board.rows, table.cells, strict=True):
        holder = (
            reference_board.results[standing.result.matches[0].slot][1] if row["rank"] else None
        )
        by = holder.by if holder and holder.entry.role == "attack" else MAINTAINERS
        cells.insert(place, by if holder else "")
    return table


def _picture(
    reference_board: ReferenceBoard, track_info: TrackInfo, match: Match, names: Sequence[str]
) -> bytes | None:
    """Records keep only the first gallery."""
    first = track_info.galleries[0]
    files = {
        tuple(f.pictures): control_picture(track_info.name, n) for n, f in enumerate(first.once)
    }
    files[tuple(first.each)] = reference_board.results[match.slot][2].picture or ""
    return reference_board.file(files.get(tuple(names), ""))


def _threats(reference_board: ReferenceBoard) -> wording.Table | None:
    if reference_board.info is None or len(reference_board.boards) < 2:
        return None
    table = threat_table(reference_board.boards, reference_board.info.id)
    absent = [
        [label, "", *["not played"] * len(reference_board.boards)]
        for label in reference_board.unplayed()
    ]
    return replace(table, cells=[*table.cells, *absent])


def _citation(reference_board: ReferenceBoard) -> str:
    dates = sorted(run.date for record in reference_board.records for run in record.runs)
    edition = digest([asdict(record) for record in reference_board.records])[:12]
    return (
        f"@misc{{inversion-arena-{reference_board.name},\n"
        f"  title  = {{inversion-arena: reference board {reference_board.name}}},\n"
        "  author = {{The inversion-arena developers}},\n"
        f"  year   = {{{dates[-1][:4]}}},\n"
        f"  note   = {{Records of {dates[-1]}, edition {edition}}}\n}}"
    )


def _provenance(record: Record) -> dict[str, Any]:
    return {
        "record": record,
        "parameters": ", ".join(f"{k}={v}" for k, v in record.entry.texts.items()),
        "hashes": ", ".join(f"{name} {own[:12]}" for name, own in record.entry.code.items()),
    }


def _page(name: str, reference_board: ReferenceBoard, links: dict[str, ReferenceBoard]) -> Files:
    page = Page(
        name,
        bool(reference_board.info and reference_board.info.pictures_may_leave),
        f"{reference_board.name}/",
    )
    for record in reference_board.records:
        page.offer(f"records/{record.file}", as_bytes(record))
        if record.source:
            page.offer(f"records/{record.source}", reference_board.file(record.source) or b"")
    return page.render(
        "reference.html",
        reference_board=reference_board,
        links=links,
        sections=[
            board_section(
                page, Listing([board]), partial(_picture, reference_board, board.track_info)
            )
            | {"table": table_of(reference_board, board)}
            for board in reference_board.boards
        ],
        threats=_threats(reference_board),
        records=list(map(_provenance, reference_board.records)),
        citation=_citation(reference_board) if reference_board.records else None,
        settings=explaining.settings(reference_board.boards) if reference_board.boards else [],
    )


def build_site(reference_boards: Sequence[ReferenceBoard]) -> Files:
    """The first board is the front page."""
    pages = {
        INDEX if one is reference_boards[0] else f"{one.name}.html": one for one in reference_boards
    }
    return {n: file for name, one in pages.items() for n, file in _page(name, one, pages).items()}


def site_patterns(name: str) -> list[str]:
    """What the site of this one board may write."""
    own = [f"{glob.escape(name)}/{folder}/*" for folder in ("plots", "tables", "records")]
    return [INDEX, f"{pictures_beside(INDEX)}/*", *own]

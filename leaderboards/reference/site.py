"""This module builds the reference boards' static pages, which need no server."""

import glob
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from arena.hashing import digest
from arena.leaderboards.pages.render import Page, pictures_beside
from arena.leaderboards.pages.sections import board_section
from arena.leaderboards.reference.board import MAINTAINERS, ReferenceBoard
from arena.leaderboards.reference.records import as_bytes, control_picture
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_table
from arena.notices import examples
from arena.ranking.boards import Board
from arena.ranking.standings import Standing
from arena.store.folder import Files
from arena.store.records import Match
from arena.store.tracks import TrackInfo

INDEX = "index.html"


def table_of(reference: ReferenceBoard, board: Board, columns: Sequence[str] = ()) -> wording.Table:
    """The table also names who holds each row's best attack, and what has not been played."""
    table = Listing([board], columns=columns).table()
    name = board.track.name
    machines = {run.hardware for _, _, run in reference.results.values() if run.track == name}
    if len(machines) > 1 and (tolerance := reference.about.tolerance.get(name)):
        table.notes.append(
            f"These records come from {len(machines)} kinds of processor, between which a score "
            f"may move by {tolerance:.0%}."
        )
    if unplayed := reference.unplayed(board):
        table.notes.append(f"Not played on this track: {examples(unplayed, len(unplayed))}.")
    if "Attack" not in table.headings:
        return table
    place = table.headings.index("Attack") + 1
    table.headings.insert(place, "Attack by")
    table.numeric.insert(place, False)
    for standing, cells in zip(board.standings, table.cells, strict=True):
        cells.insert(place, _attack_by(reference, standing) if standing.is_scored else "")
    return table


def _attack_by(reference: ReferenceBoard, standing: Standing) -> str:
    _, record, _ = reference.results[standing.result.matches[0].slot]
    return record.by if record.entry.role == "attack" else MAINTAINERS


def _picture(
    reference: ReferenceBoard, track: TrackInfo, match: Match, names: Sequence[str]
) -> bytes | None:
    """Records keep only the first gallery."""
    first = track.galleries[0]
    files = {tuple(f.pictures): control_picture(track.name, n) for n, f in enumerate(first.once)}
    files[tuple(first.each)] = reference.results[match.slot][2].picture or ""
    return reference.file(files.get(tuple(names), ""))


def _threats(reference: ReferenceBoard) -> wording.Table | None:
    if reference.info is None or len(reference.boards) < 2:
        return None
    table = threat_table(reference.boards, reference.info.id)
    blanks = ["" if numeric else "not played" for numeric in table.numeric[1:]]
    absent = [[label, *blanks] for label in reference.unplayed()]
    return replace(table, cells=[*table.cells, *absent])


def _citation(reference: ReferenceBoard) -> str:
    dates = sorted(run.date for record in reference.records for run in record.runs)
    edition = digest([asdict(record) for record in reference.records])[:12]
    return (
        f"@misc{{inversion-arena-{reference.name},\n"
        f"  title  = {{inversion-arena: reference board {reference.name}}},\n"
        "  author = {{The inversion-arena developers}},\n"
        f"  year   = {{{dates[-1][:4]}}},\n"
        f"  note   = {{Records of {dates[-1]}, edition {edition}}}\n}}"
    )


def _page(name: str, reference: ReferenceBoard, links: dict[str, ReferenceBoard]) -> Files:
    page = Page(name, reference.shares_pictures, f"{reference.name}/")
    for record in reference.records:
        page.offer(f"records/{record.file}", as_bytes(record))
        if record.source:
            page.offer(f"records/{record.source}", reference.file(record.source) or b"")
    return page.render(
        "reference.html",
        reference=reference,
        links=links,
        sections=[
            board_section(page, Listing([board]), partial(_picture, reference, board.track))
            | {"table": table_of(reference, board)}
            for board in reference.boards
        ],
        threats=_threats(reference),
        citation=_citation(reference) if reference.records else None,
        settings=explaining.settings(reference.boards) if reference.boards else [],
    )


def build_site(references: Sequence[ReferenceBoard]) -> Files:
    """The first board is the front page."""
    pages = {INDEX if one is references[0] else f"{one.name}.html": one for one in references}
    return {n: file for name, one in pages.items() for n, file in _page(name, one, pages).items()}


def site_patterns(name: str) -> list[str]:
    """These patterns match all that the site of this one board may write."""
    own = [f"{glob.escape(name)}/{folder}/*" for folder in ("plots", "tables", "records")]
    return [INDEX, f"{pictures_beside(INDEX)}/*", *own]

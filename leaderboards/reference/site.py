"""This module builds the reference boards' static pages, which need no server."""

import glob
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from arena.errors import require
from arena.hashing import digest
from arena.leaderboards.pages.render import Page, pictures_beside
from arena.leaderboards.pages.sections import board_section
from arena.leaderboards.reference import front
from arena.leaderboards.reference.board import MAINTAINERS, ReferenceBoard
from arena.leaderboards.reference.entries import ENTRY_PAGES, entry_pages, is_entry_page, links
from arena.leaderboards.reference.records import as_bytes
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_table
from arena.notices import examples
from arena.ranking.boards import Board
from arena.ranking.standings import Standing
from arena.store.folder import Files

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


def _threats(reference: ReferenceBoard) -> wording.Table | None:
    if reference.info is None or len(reference.boards) < 2:
        return None
    table = threat_table(reference.boards, reference.info.id)
    blanks = ["" if numeric else "not played" for numeric in table.numeric[1:]]
    absent = [[label, *blanks] for label in reference.unplayed()]
    return replace(table, cells=[*table.cells, *absent])


def _citation(reference: ReferenceBoard, address: str | None) -> str | None:
    if not (dates := sorted(run.date for record in reference.records for run in record.runs)):
        return None
    edition = digest([asdict(record) for record in reference.records])[:12]
    fields = {
        "title": f"inversion-arena: reference board {reference.name}",
        "author": "{The inversion-arena developers}",
        "year": dates[-1][:4],
        "url": address,
        "note": f"Records of {dates[-1]}, edition {edition}",
    }
    lines = [f"  {key:6} = {{{value}}}" for key, value in fields.items() if value]
    return f"@misc{{inversion-arena-{reference.name},\n" + ",\n".join(lines) + "\n}"


def _board_page(reference: ReferenceBoard, **common: Any) -> Files:
    page = Page(reference.page, reference.shares_pictures, f"{reference.name}/", links(reference))
    for record in reference.records:
        page.offer(f"records/{record.file}", as_bytes(record))
        if record.source:
            page.offer(f"records/{record.source}", reference.file(record.source) or b"")
    return page.render(
        "reference.html",
        reference=reference,
        sections=[
            board_section(page, Listing([board]), partial(reference.picture, board.track))
            | {"table": table_of(reference, board)}
            for board in reference.boards
        ],
        threats=_threats(reference),
        citation=_citation(reference, common["address"]),
        settings=explaining.settings(reference.boards) if reference.boards else [],
        **common,
    )


def build_site(references: Sequence[ReferenceBoard], address: str | None = None) -> Files:
    """The front page shows the first board that has a chart, or else the first with records."""
    taken = [one.name for one in references if one.page == INDEX or is_entry_page(one.page)]
    require(not taken, f"The site needs that name for another page; rename {examples(taken)}")
    first = max(references, key=lambda one: (bool(front.chart(one)), bool(one.boards)))
    common = {"references": references, "address": address}
    files = Page(INDEX, links=links(first)).render(
        "front.html",
        reference=first,
        chart=front.chart(first),
        found=front.found(first),
        trust=front.trust(first),
        client=explaining.CLIENT,
        guess=explaining.GUESS,
        citation=_citation(first, address),
        **common,
    )
    for reference in references:
        files |= _board_page(reference, **common)
    return files | entry_pages(references, common)


def site_patterns(name: str) -> list[str]:
    """These patterns match all that the site of this one board may write."""
    name = glob.escape(name)
    own = [f"{name}/{folder}/*" for folder in ("plots", "tables", "records")]
    pages = [f"{name}.html", *ENTRY_PAGES]
    return [INDEX, *pages, *(f"{pictures_beside(page)}/*" for page in (INDEX, *pages)), *own]

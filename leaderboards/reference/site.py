"""The reference boards as static pages, which need no server."""

import glob
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from arena.hashing import digest
from arena.leaderboards.pages.render import Page, pictures_beside
from arena.leaderboards.pages.sections import board_section
from arena.leaderboards.reference.ledger import MAINTAINERS, Ledger
from arena.leaderboards.reference.records import Record, as_bytes
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_table
from arena.notices import examples
from arena.ranking.boards import Board
from arena.store.folder import Files
from arena.store.records import Match
from arena.store.sheets import Sheet

INDEX = "index.html"


def control_picture(track: str, number: int) -> str:
    return f"control.{track}.{number}.png"


def table_of(ledger: Ledger, board: Board, columns: Sequence[str] = ()) -> wording.Table:
    """With who holds each row's best known attack, and what has not been played."""
    table = Listing([board], columns=columns).table()
    track = board.sheet.name
    machines = {run.hardware for _, _, run in ledger.results.values() if run.track == track}
    if len(machines) > 1 and (tolerance := ledger.about.tolerance.get(track)):
        table.notes.append(
            f"These records come from {len(machines)} kinds of processor, between which a score "
            f"may move by {tolerance:.0%}."
        )
    if unplayed := ledger.unplayed(board):
        table.notes.append(f"Not played on this track: {examples(unplayed, len(unplayed))}.")
    if "Attack" not in table.headings:
        return table
    place = table.headings.index("Attack") + 1
    table.headings.insert(place, "Attack by")
    table.numeric.insert(place, False)
    for standing, row, cells in zip(board.standings, board.rows, table.cells, strict=True):
        holder = ledger.results[standing.result.matches[0].slot][1] if row["rank"] else None
        by = holder.by if holder and holder.entry.role == "attack" else MAINTAINERS
        cells.insert(place, by if holder else "")
    return table


def _picture(ledger: Ledger, sheet: Sheet, match: Match, names: Sequence[str]) -> bytes | None:
    """Records keep only the first gallery."""
    first = sheet.galleries[0]
    files = {tuple(f.pictures): control_picture(sheet.name, n) for n, f in enumerate(first.once)}
    files[tuple(first.each)] = ledger.results[match.slot][2].picture or ""
    return ledger.file(files.get(tuple(names), ""))


def _threats(ledger: Ledger) -> wording.Table | None:
    if ledger.info is None or len(ledger.boards) < 2:
        return None
    table = threat_table(ledger.boards, ledger.info.id)
    absent = [[label, "", *["not played"] * len(ledger.boards)] for label in ledger.unplayed()]
    return replace(table, cells=[*table.cells, *absent])


def _citation(ledger: Ledger) -> str:
    dates = sorted(run.date for record in ledger.records for run in record.runs)
    edition = digest([asdict(record) for record in ledger.records])[:12]
    return (
        f"@misc{{inversion-arena-{ledger.name},\n"
        f"  title  = {{inversion-arena: reference board {ledger.name}}},\n"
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


def _page(name: str, ledger: Ledger, links: dict[str, Ledger]) -> Files:
    page = Page(name, bool(ledger.info and ledger.info.pictures_may_leave), f"{ledger.name}/")
    for record in ledger.records:
        page.offer(f"records/{record.file}", as_bytes(record))
        if record.source:
            page.offer(f"records/{record.source}", ledger.file(record.source) or b"")
    return page.render(
        "reference.html",
        ledger=ledger,
        links=links,
        sections=[
            board_section(page, Listing([board]), partial(_picture, ledger, board.sheet))
            | {"table": table_of(ledger, board)}
            for board in ledger.boards
        ],
        threats=_threats(ledger),
        records=list(map(_provenance, ledger.records)),
        citation=_citation(ledger) if ledger.records else None,
        settings=explaining.settings(ledger.boards) if ledger.boards else [],
    )


def build_site(ledgers: Sequence[Ledger]) -> Files:
    """The first board is the front page."""
    pages = {INDEX if one is ledgers[0] else f"{one.name}.html": one for one in ledgers}
    return {n: file for name, one in pages.items() for n, file in _page(name, one, pages).items()}


def site_patterns(name: str) -> list[str]:
    """What the site of this one board may write."""
    own = [f"{glob.escape(name)}/{folder}/*" for folder in ("plots", "tables", "records")]
    return [INDEX, f"{pictures_beside(INDEX)}/*", *own]

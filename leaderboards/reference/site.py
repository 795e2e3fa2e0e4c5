"""The reference boards as static pages, which need no server."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from arena.hashing import digest
from arena.leaderboards.pages.galleries import pictured
from arena.leaderboards.pages.pictures import data_uri
from arena.leaderboards.pages.render import render
from arena.leaderboards.pages.report import Files, section_of
from arena.leaderboards.reference.ledger import MAINTAINERS, Ledger
from arena.leaderboards.reference.records import Record, as_bytes
from arena.leaderboards.tables import explaining, wording
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_table
from arena.notices import examples
from arena.ranking.boards import Board

INDEX = "index.html"


def control_picture(track: str, number: int) -> str:
    return f"control.{track}.{number}.png"


def table_of(ledger: Ledger, board: Board, columns: Sequence[str] = ()) -> wording.Table:
    """With who holds each row's best known attack, and what has not been played."""
    table = Listing([board], columns=columns).table()
    track = board.sheet.name
    machines = {one.run.hardware for one in ledger.results.values() if one.run.track == track}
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
        holder = ledger.results[standing.result.matches[0].slot].record if row["rank"] else None
        by = holder.by if holder and holder.entry.role == "attack" else MAINTAINERS
        cells.insert(place, by if holder else "")
    return table


def _pictures(ledger: Ledger, board: Board) -> Iterator[dict[str, Any]]:
    sheet = board.sheet
    named = [
        (figure.title, figure.caption, control_picture(sheet.name, number))
        for gallery in sheet.galleries[:1]
        for number, figure in enumerate(gallery.once)
    ]
    for title, caption, match in pictured(board):
        named.append((title, caption, ledger.results[match.slot].run.picture or ""))
    for title, caption, name in named:
        if content := ledger.file(name):
            yield {"title": title, "caption": caption, "source": data_uri(content, "image/png")}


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
        "parameters": ", ".join(f"{k}={v}" for k, v in record.entry.parameters.items()),
        "hashes": ", ".join(f"{name} {own[:12]}" for name, own in record.entry.code.items()),
    }


def _page(ledger: Ledger, links: dict[str, Ledger]) -> tuple[bytes, Files]:
    files: Files = {f"records/{record.file}": as_bytes(record) for record in ledger.records}
    for source in filter(None, (record.source for record in ledger.records)):
        files[f"records/{source}"] = ledger.file(source) or b""
    sections = []
    for board in ledger.boards:
        section, own = section_of(board, Listing([board]), {}, folder=f"{ledger.name}/")
        files |= own
        table, pictures = table_of(ledger, board), list(_pictures(ledger, board))
        sections.append(section | {"table": table, "pictures": pictures})
    page = render(
        "reference.html",
        ledger=ledger,
        links=links,
        sections=sections,
        threats=_threats(ledger),
        records=list(map(_provenance, ledger.records)),
        citation=_citation(ledger) if ledger.records else None,
        settings=explaining.settings(ledger.boards) if ledger.boards else [],
    )
    return page.encode(), {f"{ledger.name}/{name}": content for name, content in files.items()}


def build_site(ledgers: Sequence[Ledger]) -> Files:
    """The first board is the front page."""
    pages = {INDEX if one is ledgers[0] else f"{one.name}.html": one for one in ledgers}
    files: Files = {}
    for name, ledger in pages.items():
        page, own = _page(ledger, pages)
        files |= own | {name: page}
    return files

"""Each defense and attack has a page, with its entries on every board."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from typing import Any
from urllib.parse import quote

from arena.leaderboards.pages.galleries import galleries
from arena.leaderboards.pages.render import Page
from arena.leaderboards.reference.board import ReferenceBoard
from arena.leaderboards.reference.records import Record, family_of, stem_of
from arena.leaderboards.tables import explaining, fields, wording
from arena.leaderboards.tables.wording import ACCURACY, number
from arena.ranking.boards import Board
from arena.ranking.standings import Standing
from arena.store.folder import Files
from arena.store.records import UNDEFENDED, Entry, prefixes
from arena.store.tracks import RECOVERED, Column

ENTRY_PAGES = ("defense-*.html", "attack-*.html")


def is_entry_page(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in ENTRY_PAGES)


def _page_of(entry: Entry) -> str:
    return f"{entry.role}-{family_of(entry).lower()}.html"


def _anchor(reference: ReferenceBoard, entry: Entry) -> str:
    return f"{reference.name}-{stem_of(entry)}"


def _entries(reference: ReferenceBoard) -> list[tuple[Entry, Record]]:
    """The protocol's attacks have no record of their own, so the undefended model's stands in."""
    control = [record for record in reference.records if record.entry.label == UNDEFENDED]
    own = [(record.entry, record) for record in reference.records]
    return own + [(attack, record) for record in control for attack in record.opponents]


def links(reference: ReferenceBoard) -> dict[str, str]:
    return {
        entry.label: f"{quote(_page_of(entry))}#{quote(_anchor(reference, entry))}"
        for entry, _ in _entries(reference)
    }


def entry_pages(references: Sequence[ReferenceBoard], common: Mapping[str, Any]) -> Files:
    families = defaultdict(list)
    for reference in references:
        for entry, record in _entries(reference):
            families[_page_of(entry)].append((reference, entry, record))
    files: Files = {}
    for name, members in families.items():
        page = Page(name)
        sections = [_section(page, *member) for member in members]
        terms = {term: text for one in sections for term, text in _terms(one["reference"])}
        files |= page.render("entry.html", sections=sections, glossary=terms.items(), **common)
    return files


def _section(page: Page, reference: ReferenceBoard, entry: Entry, record: Record) -> dict[str, Any]:
    documents = (record.documents.get(part.name) for part in entry.parts)
    standings = [
        next((one for one in board.standings if one.entry.version == entry.version), None)
        for board in reference.boards
    ]
    results = _of_defense if entry.role == "defense" else _of_attack
    return {
        "reference": reference,
        "entry": entry,
        "record": record,
        "anchor": _anchor(reference, entry),
        "sources": [document.source for document in documents if document and document.source],
        "settings": list(_settings(entry, record, next(filter(None, standings), None))),
        "tracks": [
            {"track": board.track, **results(page, reference, board, entry, standing)}
            for board, standing in zip(reference.boards, standings, strict=True)
        ],
        "commands": list(dict.fromkeys(run.command for run in record.runs)),
    }


def _settings(entry: Entry, record: Record, standing: Standing | None) -> Iterator[tuple[str, str]]:
    """List what was set or tuned, and each default whose meaning its plugin gives."""
    chosen = fields.chosen(standing) if standing else {}
    for prefix, part in zip(prefixes([p.name for p in entry.parts]), entry.parts, strict=True):
        document = record.documents.get(part.name)
        for key in part.parameters:
            meaning, value = document.meanings.get(key, "") if document else "", part.text(key)
            if key in part.tuned:
                value = chosen.get(prefix + key) or chosen.get(key, value)
                meaning += " The arena chose it, to lose as much accuracy as the board allows."
            if meaning or key in (part.given or ()):
                yield f"{prefix}{key} = {value}", meaning.strip()


def _of_defense(
    page: Page, reference: ReferenceBoard, board: Board, entry: Entry, standing: Standing | None
) -> dict[str, Any]:
    if standing is None or not standing.is_scored:
        return {"text": "Not played."}
    row, meanings = standing.row, wording.FLAGS | board.track.flags
    notes = [f"{flag}: {meanings[flag]}." for flag in row["flags"] if flag in meanings]
    figures = [
        (figure, page.picture(png, reference.shares_pictures))
        for _, own in galleries(board, partial(reference.picture, board.track), standing)
        for figure, png in own
    ]
    return {"text": " ".join(_result(board, standing)), "notes": notes, "figures": figures}


def _result(board: Board, standing: Standing) -> Iterator[str]:
    row, score, plain = standing.row, board.track.ranking, board.undefended

    def beside(name: str, column: Column) -> str:
        value = number(column, row[name])
        if plain is None or plain is standing:
            return value
        return f"{value} ({number(column, plain.row[name])} with no defense)"

    if row["rank"]:
        yield f"It ranks {row['rank']} of {len(board.ranked)}{', in a tie' * row['tied']}."
    if row["status"] != "ranked":
        reason = row["reason"] or f"it loses {row['points_lost']:.1f} points of accuracy"
        yield f"It is {row['status'].replace('_', ' ')}: {reason}."
    yield f"Its accuracy is {beside('accuracy', ACCURACY)}."
    yield f"The strongest attack is {wording.attack_name(row['attack'], row['epoch'])}."
    if recovered := board.track.by_name.get(RECOVERED):
        yield f"It recovers {beside(RECOVERED, recovered)}."
    guess = f", where a guess scores {number(score, board.guess)}" * (board.guess is not None)
    yield f"{score.heading} is {beside(score.name, score)}{guess}."


def _of_attack(
    page: Page, reference: ReferenceBoard, board: Board, entry: Entry, standing: Standing | None
) -> dict[str, Any]:
    score, cells = board.track.ranking, []
    for rival in board.standings:
        own = [result for (version, _), result in rival.results.items() if version == entry.version]
        if best := min(own, key=lambda result: result.privacy, default=None):
            strongest = wording.attack_name(rival.row["attack"], rival.row["epoch"])
            cells.append([rival.name, number(score, best.mean(score.name)), strongest])
    headings = ["Defense", score.heading, "The strongest attack"]
    table = wording.Table("", headings, [False, True, False], cells, [])
    return {"text": "", "table": table} if cells else {"text": "Not played."}


def _terms(reference: ReferenceBoard) -> Iterator[tuple[str, str]]:
    for track in (board.track for board in reference.boards):
        for column in filter(None, [track.by_name.get(RECOVERED), track.ranking]):
            yield column.heading, f"{column.meaning} A defender wants it {column.private}."
    yield "Guess", explaining.GUESS
    yield "Client", explaining.CLIENT

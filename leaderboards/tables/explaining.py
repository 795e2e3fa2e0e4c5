"""This module says what a board found, what its words mean, and how to play it again."""

import shlex
from collections.abc import Iterator, Sequence

from arena.engine.protocol.schema import flattened
from arena.leaderboards.tables import wording
from arena.notices import examples, without_paths
from arena.ranking.boards import Board
from arena.ranking.commands import FROM_PYTHON, run_command
from arena.ranking.standings import Row
from arena.store.records import UNDEFENDED, Entry

_TERMS = {
    UNDEFENDED: "The model with no defense, which every board has for comparison.",
    "Accuracy": "The share of test images that the defended model classifies rightly.",
    "Rank": "By privacy, among the entries within the accuracy budget. A tie (=) concerns the "
    "privacy score alone.",
    "Attack": "The strongest one, whose scores the row shows.",
    "Pareto": "No other entry is at least as accurate and as private, and better in one of them.",
    "over budget": "It loses more accuracy than the budget allows, so it ranks after the others.",
    "Controls": "Guesses made without anything from the defended model. An attack that does no "
    "better has shown nothing.",
}


def finding(board: Board) -> str:
    """Say whether any of the board's defenses protects anything."""
    rows = [row for row in board.rows if row["rank"]]
    tried = [row for row in rows if row["defense"] != UNDEFENDED]
    within = [row for row in tried if row["status"] == "ranked"]
    if not rows:
        return "No entry is complete yet, so this board shows nothing."
    if all("uninformative" in row["flags"] for row in rows):
        return "This board shows nothing: its attacks are no better than a guess, even undefended."
    if not within:
        budget = f"{board.info.accuracy_budget:g} points of accuracy"
        none = f"Every defense loses over {budget}." if tried else "No defense has played yet."
        return f"{none} {_beside_controls(board, None)}".strip()
    if held := [row["defense"] for row in within if "unbroken" in row["flags"]]:
        opening = (
            f"Against {examples(held)}, no attack did better than a guess, which does not show "
            "that none can."
        )
    elif any("uninformative" in row["flags"] for row in within):
        opening = "Some of these scores come from attacks that are too weak to show anything."
    else:
        opening = (
            "No defense here stops the leak at an acceptable price: against each one within the "
            "accuracy budget, an attack does better than a guess."
        )
    return f"{opening} {_beside_controls(board, within[0])}"


def _beside_controls(board: Board, best: Row | None) -> str:
    score, parts = board.track.ranking, []
    if best:
        parts.append(f"{wording.number(score, best[score.name])} for the best, {best['defense']}")
    for row in board.rows:
        if row["defense"] == UNDEFENDED and row["rank"]:
            parts.append(f"{wording.number(score, row[score.name])} with no defense")
            guesses = [row[name] for name in board.track.controls if row[name] is not None]
            if guesses:
                parts.append(
                    f"{wording.number(score, min(guesses, key=score.privacy))} for a guess"
                )
    return f"{score.heading} ({score.private} is more private) is {'; '.join(parts)}." * bool(parts)


def glossary(board: Board, table: wording.Table) -> Iterator[tuple[str, str]]:
    """Define each term that the table uses."""
    used = " ".join([*table.headings, *(cell for cells in table.cells for cell in cells)])
    for column in board.track.columns:
        if column.meaning and not column.best_of and wording.heading(column) in table.headings:
            direction = f" A defender wants it {column.private}." * bool(column.private)
            yield column.heading, column.meaning + direction
    yield from ((term, text) for term, text in _TERMS.items() if term in f"{used} Controls")


def settings(boards: Sequence[Board]) -> list[tuple[str, str]]:
    """List the protocol's keys that have a value, except those of unplayed tracks."""
    info = boards[0].info
    unplayed = {track.name for track in info.tracks} - {board.track.name for board in boards}
    return [
        (key, str(value))
        for key, value in flattened(info.protocol)
        if value not in (None, "", []) and not {"root", "defaults", *unplayed} & {*key.split(".")}
    ]


def reproduction(boards: Sequence[Board]) -> tuple[list[str], list[str]]:
    """Return the commands that give the ranked rows, and remarks on any other rows."""
    runs: dict[tuple[frozenset[str], int], dict[str, Entry]] = {}
    left_out: dict[str, None] = {}
    for board in boards:
        named = [standing.entry for standing in board.ranked if standing.entry.spec]
        left_out |= {s.name: None for s in board.standings if s.entry not in named}
        if named:
            key = frozenset(entry.version for entry in named), 1 + board.ranked[0].seeds[-1]
            runs.setdefault(key, {}).update({e.version: e for e in (*named, *board.attacks)})
    commands = [run_command(boards[0].info, own.values(), key[1]) for key, own in runs.items()]
    remarks = [f"This board was played {FROM_PYTHON}."] * (None in commands)
    if left_out and None not in commands:
        remarks.append(
            f"Left out, as unranked or passed from Python as objects: {examples(list(left_out))}."
        )
    guard = ["--board", boards[0].info.id]  # With it, they refuse to play any other board.
    typed = (shlex.join([*words, *guard]) for words in commands if words)
    lines = [without_paths(line, boards[0].info.folder) for line in typed]
    remarks += ["… stands for a folder that this page does not name."] * ("…/" in "".join(lines))
    return lines, remarks

"""This module says what a board's words mean, and how to play it again."""

import re
import shlex
from collections.abc import Iterator, Sequence

from arena.engine.protocol.schema import flattened
from arena.leaderboards.tables import wording
from arena.notices import examples, without_paths
from arena.ranking.boards import Board
from arena.ranking.commands import FROM_PYTHON, run_command
from arena.store.records import UNDEFENDED, Entry

_TERMS = {
    UNDEFENDED: "The model with no defense, which every board has for comparison.",
    "Accuracy": "The share of test images that the defended model classifies rightly.",
    "Rank": "One plus the number of entries that are surely more private, among those within the "
    "budgets. A shared rank (=) concerns the privacy score alone.",
    "Balanced accuracy": "The mean of the classes' accuracies. It sets a defense's price.",
    "Chosen": "The setting that the arena chose for an entry that says tune, so that it loses as "
    "much accuracy as is allowed.",
    "Attack": "The strongest one, whose scores the row shows. An epoch is one pass of the training "
    "over its images.",
    "Attack by": "Who entered that attack.",
    "Budget": "How many steps the strongest attack took.",
    "Seeds": "How many times the entry was trained and attacked, each with other random numbers.",
    "Pareto": "No other entry is at least as accurate and as private, and better in one of them.",
    "converged": "Longer attacks could not change its rank, going by what doubling them gained.",
    "over budget": "It costs more accuracy, or more of the client's arithmetic, than is allowed, "
    "so it ranks after the others.",
    "unmeasured": "Its attacks or its judge cannot show how private it is, so it has no rank.",
}
GUESS = (
    "The best that an attacker can do without rebuilding anything, such as showing a typical image "
    "of the class. An attack that does no better has shown nothing."
)
CLIENT = (
    "The client runs a model's first layers on a private image, and sends their output, the "
    "activations, to a server that runs the rest. The client alone does without the server."
)


def glossary(board: Board, table: wording.Table) -> Iterator[tuple[str, str]]:
    """Define each term that the table uses."""
    used = " ".join([*table.headings, *(cell for cells in table.cells for cell in cells)])
    for column in board.track.columns:
        if column.meaning and not column.best_of and wording.heading(column) in table.headings:
            direction = f" A defender wants it {column.private}." * bool(column.private)
            yield column.heading, column.meaning + direction
    yield from ((term, text) for term, text in _TERMS.items() if re.search(rf"\b{term}\b", used))
    yield "Guess", GUESS
    if board.client_alone is not None:
        yield "Client", CLIENT


def settings(boards: Sequence[Board]) -> list[tuple[str, str]]:
    """List the protocol's keys that have a value, except those of unplayed tracks."""
    info = boards[0].info
    unplayed = {track.name for track in info.tracks} - {board.track.name for board in boards}
    unplayed.discard("training")  # That section holds the recipe, which every track uses.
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

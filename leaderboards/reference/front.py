"""This module says what one board found, and how far to trust it, for the site's front page."""

from dataclasses import dataclass
from typing import Any

from arena.leaderboards.reference.board import ReferenceBoard
from arena.leaderboards.tables.finding import client_alone, leaders, needless_server, sentences
from arena.leaderboards.tables.wording import ACCURACY, number
from arena.ranking.boards import Board
from arena.ranking.standings import Row
from arena.store.records import UNCONVERGED, UNDEFENDED
from arena.store.tracks import RECOVERED, Column

MAX_BARS = 30


@dataclass(frozen=True)
class Question:
    """A track is charted by a share that leaks, so that every bar runs from 0 to 100%."""

    board: Board
    share: Column

    @property
    def name(self) -> str:
        return self.board.track.question or self.board.track.name

    def value(self, defense: str) -> float | None:
        rows = (row for row in self.board.rows if row["defense"] == defense)
        return next((row[self.share.name] for row in rows), None)


def _questions(reference: ReferenceBoard) -> list[Question]:
    """Choose the first two tracks that have the same share."""
    every = [Question(b, b.track.by_name.get(RECOVERED, b.track.ranking)) for b in reference.boards]
    shares = [one for one in every if one.share.digits is None]
    return [one for one in shares if one.share.name == shares[0].share.name][:2]


def chart(reference: ReferenceBoard) -> dict[str, Any] | None:
    if not (questions := _questions(reference)):
        return None
    board = questions[0].board
    shown = [
        row for n, row in enumerate(board.rows) if n < MAX_BARS or row["defense"] == UNDEFENDED
    ]
    return {
        "questions": questions,
        "rows": [(row, _price(row)) for row in shown],
        "more": len(board.rows) - len(shown),
        "alone": client_alone(board),
    }


def _price(row: Row) -> str:
    status = f", {row['status'].replace('_', ' ')}" * (row["status"] != "ranked")
    return f"{number(ACCURACY, row['accuracy'])}{status}"


def found(reference: ReferenceBoard) -> str:
    questions = [one for one in _questions(reference) if one.value(UNDEFENDED) is not None]
    if not (questions and questions[0].board.ranked):
        return sentences(reference.boards[0])[0] if reference.boards else ""
    said = [needless_server(questions[0].board), *map(_answer, questions)]
    return " ".join(filter(None, said))


def _answer(question: Question) -> str:
    verb = "recovers" if question.share.name == RECOVERED else "scores"
    start = f"{question.name.capitalize()}, the" if question.board.track.question else "The"
    plain = f"{start} attacker {verb} {question.value(UNDEFENDED):.0%} with no defense"
    if not (best := leaders(question.board)):
        return f"{plain}, and no affordable defense surely lowers that."
    tied = f", which ties with {len(best) - 1} more" * (len(best) > 1)
    return f"{plain}, and {best[0][question.share.name]:.0%} against {best[0]['defense']}{tied}."


def trust(reference: ReferenceBoard) -> str:
    if not (rows := [s.row for one in _questions(reference) for s in one.board.ranked]):
        return ""
    seeds, first = sorted({row["seeds"] for row in rows}), reference.boards[0]
    times = (
        "once" if seeds == [1] else f"{' to '.join(map(str, sorted({seeds[0], seeds[-1]})))} times"
    )
    said = [
        f"Each defense was trained {times}, and the best of {len(first.attacks)} attacks counts. A "
        "new attack may recover more, so no bar shows that a model is safe."
    ]
    if unsettled := sum(UNCONVERGED in row["flags"] for row in rows):
        said.append(f"Longer attacks could still change {unsettled} of the {len(rows)} ranks.")
    if unplayed := reference.unplayed():
        said.append(f"We have not yet played {len(unplayed)} of this board's entries.")
    return " ".join(said)

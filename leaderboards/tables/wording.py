"""This module words a board's numbers, the warnings above its table and the notes beneath."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from arena.notices import examples
from arena.ranking.boards import Board
from arena.ranking.standings import BALANCED, Row
from arena.ranking.statistics import sampling_error, spread
from arena.store.tracks import Column

ACCURACY = Column(name="accuracy", heading="Accuracy", private="higher")
ACCURACIES = {
    "accuracy": ACCURACY,
    BALANCED: Column(name=BALANCED, heading="Balanced accuracy", private="higher"),
    "client_alone_accuracy": Column(name="client_alone_accuracy", heading="Client alone"),
}
FLAGS = {
    "unconverged": "its attacks were still gaining when their budget ended, so it is ranked above "
    "only the entries that it would still beat after more effort",
    "unbroken": "no attack beat a guess, which does not show that none can",
    "near_budget": "its accuracy is within sampling error of the budget's edge, so other test "
    "images could put it on the other side; tune it instead",
    "nothing_fits": "no setting that was tried fits the budget, so the cheapest is shown; move the "
    "range",
    "all_fits": "even the strongest setting that the range allows fits the budget",
    "no_effect": "a tuned parameter changed neither accuracy nor privacy at the settings tried",
    "trained_elsewhere": "the model came trained, with its own architecture and cut, so the arena "
    "cannot vouch for which images it saw, and its seeds vary only the attacks",
}
ABSENT = "trained elsewhere, so there is no training to attack"
LEARNT_SHARE = 1 / 3
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    numeric: list[bool]
    cells: list[list[str]]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    finding: list[str] = field(default_factory=list)


def one_line(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text)


def number(column: Column, value: float | None, interval: float | None = None) -> str:
    if value is None:
        return "n/a"
    if interval is not None and value + interval > column.most:
        low, high = max(0.0, value - interval), column.most
        return f"{number(column, value)} ({number(column, low)}–{number(column, high)})"
    known = (column.text(one) for one in (value, interval) if one is not None)
    return " ± ".join(known) + "%" * (column.digits is None)


def over_seeds(column: Column, values: Sequence[float]) -> str:
    """Show the mean with its interval, or else with the values' range."""
    mean, (below, above, is_range) = fmean(values), spread(values, column.most)
    if is_range and below + above:
        low, high = number(column, mean - below), number(column, mean + above)
        return f"{number(column, mean)} ({low}–{high})"
    return number(column, mean, above if len(values) > 2 else None)


def heading(column: Column) -> str:
    return column.heading + {"higher": " ↑", "lower": " ↓", None: ""}[column.private]


def remarks(row: Row) -> list[str]:
    status = "" if row["status"] == "ranked" else row["status"].replace("_", " ")
    words = [status, "Pareto" * row["pareto"], "converged" * bool(row["converged"])]
    return list(filter(None, [*words, *row["flags"], row["guarantee"]]))


def attack_name(label: str | None, epoch: int | None) -> str:
    return (label or "") + (f" at epoch {epoch}" if epoch else "")


def warnings(board: Board) -> list[str]:
    """Give the reasons why none of the board's ranks should be trusted."""
    info, found = board.info, []
    if not board.undefended or (accuracy := board.undefended.accuracy(BALANCED)) is None:
        return []
    chance = info.majority
    if accuracy - chance < LEARNT_SHARE * (1 - chance):
        found.append(
            f"The undefended model has barely learnt: it is {accuracy:.0%} accurate, and always "
            f"naming the commonest class gets {chance:.0%}. A defense has little to spoil, so "
            "the ranks say little. Raise training.epochs, or use more images or a pretrained model."
        )
    edge = min(accuracy, max(0.5, accuracy - info.accuracy_budget / 100))
    error = 100 * sampling_error(edge, info.evenness * info.test_images) if info.test_images else 0
    if info.test_images and 0 < info.accuracy_budget < error:
        needed = math.ceil(info.test_images * (error / info.accuracy_budget) ** 2)
        found.append(
            f"{info.test_images:,} test images{' of uneven classes' * board.is_uneven} measure "
            f"accuracy only to ±{error:.1f} points, so chance decides who is within the budget of "
            f"{info.accuracy_budget:g}. That needs about {needed:,}: raise data.test, or "
            "accuracy_budget."
        )
    return found


def notes(board: Board) -> list[str]:
    rows = board.rows
    order = (
        f"Most private first, among entries that lose at most {board.info.accuracy_budget:g} "
        f"points of {'balanced ' * board.is_uneven}accuracy; the others follow. Arrows point to "
        "what a defender wants."
    )
    lines = [board.info.note, order, _seeds_note(board), *_ties(board)]
    if any(standing.searches for standing in board.standings):
        lines.append(
            "A tuned setting was chosen for each seed to cost the budget on validation images. The "
            "accuracy shown is that of the test images, so it may lie on either side."
        )
    lines += _track_notes(board)
    if board.uninformative:
        lines.append(
            "Uninformative (no better than a guess on the undefended model): "
            f"{', '.join(board.uninformative)}."
        )
    present, meanings = {flag for row in rows for flag in row["flags"]}, FLAGS | board.track.flags
    present -= set(board.track.doubts)  # Their rows' reasons explain them.
    lines += [f"{flag}: {meaning}." for flag, meaning in meanings.items() if flag in present]
    reasons: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row["reason"]:
            reasons.setdefault((row["status"], row["reason"]), []).append(row["defense"])
    for (status, reason), names in reasons.items():
        lines.append(f"{status.replace('_', ' ').capitalize()}, {examples(names)}: {reason}")
    if board.absent:
        lines.append(f"Absent, {examples(board.absent)}: {ABSENT}.")
    if not all(standing.is_scored for standing in board.standings):
        lines.append("Play what is missing, or take an entry off with arena drop -d or -a NAME.")
    return list(filter(None, lines))


def _ties(board: Board) -> Iterator[str]:
    """Explain the best shared rank by its own figures."""
    if not (tied := [standing for standing in board.ranked if standing.row["tied"]]):
        return
    rank, score = tied[0].row["rank"], board.track.ranking
    values = sorted(standing.score for standing in tied if standing.row["rank"] == rank)
    texts = [number(score, value) for value in values]
    start, heading = f" The entries ranked {rank}", score.heading.rstrip(".")
    # A filter may have left only one of them.
    why = f"{start} all score {texts[0]} in {heading}." * (len(texts) > 1)
    if texts[0] != texts[-1]:
        why = (
            f"{start} score from {texts[0]} to {texts[-1]} in {heading}, but other images, another "
            "training or a longer attack could reverse their order."
        )
    yield f"= marks a shared rank.{why} A rank is one plus the number of surely better entries."


def _seeds_note(board: Board) -> str:
    counts = {standing.row["seeds"] for standing in board.undefended_first or board.standings}
    if len(counts) > 1:
        return (
            f"Entries have {min(counts)} to {max(counts)} seeds. Each shows the mean of its own, "
            "and two are compared on those that both have played."
        )
    if (seeds := counts.pop()) == 1:
        return "Single seed: ranks allow for the usual variation between trainings."
    if seeds == 2:
        return "Mean and range of 2 seeds, which are too few for an interval."
    return f"Mean ± 95% interval over {seeds} seeds, or their range if that would pass 0 or 100%."


def _track_notes(board: Board) -> list[str]:
    return [
        note.text.format(*(number(board.track.by_name[name], row[name]) for name in note.scores))
        for row in [standing.row for standing in board.undefended_first[:1]]
        for note in board.track.notes
        if all(row[name] is not None for name in note.scores)
    ]

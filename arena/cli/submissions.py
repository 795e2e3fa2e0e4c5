"""Checking a played submission against a reference board, and publishing it."""

from collections.abc import Iterator, Sequence

from arena.leaderboards.reference.agreement import disagreements
from arena.leaderboards.reference.board import ReferenceBoard, Submission
from arena.leaderboards.tables.wording import one_line
from arena.notices import examples, notice
from arena.store.records import BoardInfo

MISMATCH = 3


def check(reference: ReferenceBoard, control: Submission) -> Iterator[str]:
    if recorded := reference.under(control.record.file):
        yield from disagreements(recorded, control.record, reference)


def publish(
    reference: ReferenceBoard,
    info: BoardInfo,
    control: Submission,
    entries: Sequence[Submission],
    faults: Sequence[str],
    force: bool,
    renew: bool = False,
) -> int:
    """The undefended model's record is written if a track lacks it, or to `renew` it."""
    if faults and not renew:
        return exit_status(faults, "Nothing was added to the board")
    recorded = reference.under(control.record.file)
    known = {run.track for run in recorded.runs} if recorded else set()
    is_needed = renew or any(run.track not in known for run in control.record.runs)
    submissions = [*[control] * is_needed, *entries]
    for path in reference.publish(submissions, info, force):
        print(f"On the board: {path}")
    for fault in faults:
        notice(f"Renewed. {one_line(fault)}")
    if lost := reference.cells() - reference.with_entries(submissions, info).cells():
        named = [f"{attack} against {defense}" for _, defense, attack in sorted(lost)]
        notice(f"Results of an earlier version no longer count; play them again: {examples(named)}")
    return 0


def exit_status(faults: Sequence[str], consequence: str) -> int:
    for fault in faults:
        notice(f"Mismatch. {one_line(fault)}")
    notice(consequence if faults else "The undefended model scores as its record does")
    return MISMATCH if faults else 0

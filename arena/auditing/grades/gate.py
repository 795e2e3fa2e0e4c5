"""Whether an audit's rows pass `--fail-on`."""

from collections.abc import Sequence

from arena.auditing.grades.advice import place, rank
from arena.auditing.grades.findings import Row
from arena.auditing.grades.severity import Grade
from arena.store.records import UNDEFENDED


def failures(rows: list[Row], gate: str, defenses: Sequence[str]) -> list[str]:
    """A row passes only if it is below the gate and has no doubt."""
    # Beside a defense, an undefended row is only there to compare with, unless it was named.
    compared = bool(defenses) and UNDEFENDED not in defenses
    judged = [row for row in rows if not (compared and row["defense"] == UNDEFENDED)] or rows
    failing = []
    for row in judged:
        graded = f"{place(row)} is {row['severity']}"
        if rank(row) >= Grade[gate]:
            failing.append(graded)
        elif row["doubts"]:
            failing.append(f"{graded} and may leak more, because {' and '.join(row['doubts'])}")
    return failing

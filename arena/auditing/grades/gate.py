"""Whether an audit's rows pass `--fail-on`."""

from collections.abc import Sequence

from arena.auditing.grades.advice import place, rank
from arena.auditing.grades.findings import Row
from arena.auditing.grades.severity import Grade
from arena.auditing.published.findings import is_published
from arena.auditing.published.severity import HIGHEST
from arena.store.records import UNDEFENDED


def failures(rows: list[Row], gate: str, defenses: Sequence[str]) -> list[str]:
    """A row passes only if it is below the gate and has no doubt."""
    # Beside a defense, an undefended row is only there to compare with, unless it was named.
    compared = bool(defenses) and UNDEFENDED not in defenses
    cuts = [row for row in rows if not is_published(row)]
    judged = [row for row in cuts if not (compared and row["defense"] == UNDEFENDED)] or cuts
    failing = []
    for row in (*judged, *filter(is_published, rows)):
        graded = f"{place(row)} is {row['severity']}"
        if rank(row) >= min(Grade[gate], HIGHEST if is_published(row) else Grade.exact):
            failing.append(graded)
        elif row["doubts"]:
            failing.append(f"{graded} and may leak more, because {' and '.join(row['doubts'])}")
    return failing

"""Whether an audit's rows pass `--fail-on`."""

from collections.abc import Sequence

from arena.auditing.advice import place
from arena.auditing.findings import Row
from arena.auditing.severity import fails
from arena.store.records import UNDEFENDED


def failures(rows: list[Row], gate: str, defenses: Sequence[str]) -> list[str]:
    """Beside a defense, an undefended row is only there to compare with, unless it was named."""
    compared = bool(defenses) and UNDEFENDED not in defenses
    judged = [row for row in rows if not (compared and row["defense"] == UNDEFENDED)] or rows
    failing = [row for row in judged if fails(row["severity"], gate)]
    return [f"{place(row)} is {row['severity']}" for row in failing]

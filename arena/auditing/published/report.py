"""The row of published weights as a table, in plain words, and in pictures."""

from collections.abc import Iterator
from typing import Any

from arena.auditing.grades.advice import rank
from arena.auditing.grades.findings import Row
from arena.auditing.grades.severity import INCONCLUSIVE, Grade
from arena.auditing.published.findings import Finding, strongest
from arena.leaderboards.pages.pictures import stored_picture
from arena.leaderboards.pages.render import Page
from arena.leaderboards.tables.wording import Table, number
from arena.store.tracks import Column
from arena.tracks.classes import track_info

MEANINGS = {
    "recognisable": "whoever holds them can draw pictures in which the classes are recognised",
    "coarse": "whoever holds them can draw pictures that show something of the classes",
    "linkable": "no picture beat a public image, but whoever holds them can pick out look-alikes",
    "none": "these attacks learnt nothing of how the classes look, though stronger ones may",
    INCONCLUSIVE: "nothing was found, but the effort proves nothing",
}
_COLUMNS = [
    Column(name="recognition", heading="Recognition"),
    Column(name="prior_only_recognition", heading="Prior only"),
    Column(name="public_retrieval_recognition", heading="Retrieval"),
    Column(name="held_out_recognition", heading="Real images"),
    Column(name="attack_accuracy", heading="Attack acc."),
    Column(name="accuracy", heading="Accuracy"),
]


def table(row: Row) -> Table:
    figures = [
        number(column, row[column.name], row.get(f"{column.name}_ci")) for column in _COLUMNS
    ]
    notes = [
        "Recognition: how surely the attack's images are picked out of a line-up as the wanted "
        "class. Samples of a GAN of the public images, the public images that the model likes "
        "best, and real ones are judged in the same way.",
        f"Attack acc.: {track_info.MEANINGS['attack_accuracy'].lower()}",
        *[f"±: a 95% interval over {row['seeds']} seeds. The worst seed sets the grade."]
        * (row["seeds"] > 1),
        *(f"{note}." for note in row["notes"]),
    ]
    return Table(
        "Audit of the weights",
        ["Cut", "Severity", *(column.heading for column in _COLUMNS), "Attack"],
        [False] * 2 + [True] * len(_COLUMNS) + [False],
        [[row["cut"], row["severity"], *figures, row["attack"] or ""]],
        notes,
        [f"{row['cut']}: {error}" for error in row["errors"]],
    )


def summary(row: Row) -> list[str]:
    severity, leaks = row["severity"], rank(row) >= Grade.linkable
    verdict = f"The weights {'leak, and ' * leaks}are graded {severity}: {MEANINGS[severity]}."
    if row["doubts"]:
        verdict += f" They may leak {'more' if leaks else 'all the same'}, because "
        verdict += f"{' and '.join(row['doubts'])}."
    return [verdict, f"What to do next. {' '.join(_next_steps(row))}"]


def _next_steps(row: Row) -> Iterator[str]:
    if rank(row) >= Grade.linkable:
        yield "If each class is a person or a secret, treat the weights as personal data."
    if rank(row) >= Grade.coarse:
        yield "To compare ways of training that leak less, run arena run faces --data DIR."
    if row["doubts"]:
        yield "Do not rely on a grade that is in doubt: settle each doubt, and audit again."
    elif rank(row) < Grade.linkable:
        yield "Confirm it with --seeds 3, and audit again when the model changes."


def evidence(page: Page, finding: Finding, row: Row) -> dict[str, Any]:
    """Every attack of the worst seed is shown."""
    seed = strongest(finding.done).seed if finding.done else None
    figures = [
        (match.attack, f"recognition {match.scores['recognition']:.0%}", page.picture(png))
        for match in finding.done
        if match.seed == seed
        and (png := stored_picture(finding.plan.cache, match, track_info.PICTURES))
    ]
    return {
        "row": row,
        "figures": figures,
        "caption": track_info.CAPTION,
        "classes": finding.resolved.splits.class_names,
    }

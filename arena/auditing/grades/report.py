"""An audit's table, and its page."""

from collections.abc import Iterator, Sequence
from typing import Any

from arena.auditing.grades.advice import MEANINGS, defense_name, doubts, place
from arena.auditing.grades.advice import summary as of_cuts
from arena.auditing.grades.findings import Finding, Row
from arena.auditing.grades.grading import REBUILD, answers, best
from arena.auditing.grades.severity import Grade, detail_of, grade_of
from arena.auditing.model.utility import MEANINGS as AGREEMENTS
from arena.auditing.published import findings as published_findings
from arena.auditing.published import report as published
from arena.auditing.published.findings import is_published
from arena.engine.stages.stage import StageInputs
from arena.leaderboards.pages.pictures import as_png
from arena.leaderboards.pages.render import Page
from arena.leaderboards.tables.wording import FLAGS, Table, number
from arena.notices import examples
from arena.scoring.reconstructions import pictures
from arena.store.folder import Files
from arena.store.records import UNDEFENDED, Match
from arena.store.tracks import Column
from arena.tracks.activations import track_info
from arena.tracks.activations.stages import Measure

_COLUMNS = [
    Column(name="detail", heading="Detail", digits=2),
    Column(name="linkage", heading="Linked"),
    Column(name="attribute", heading="Inferred"),
    *(track_info.column_of(name, track_info.BUILT_IN[name]) for name in ("mse", "ssim", "psnr")),
    Column(name="accuracy", heading="Accuracy"),
    Column(name="agreement", heading="Agreement"),
]
_TERMS = {
    "Cut": "The part of the model that is handed over. It is a layer, whose numbers leave the "
    "device in place of the image, with how many they are in brackets; or it is the weights.",
    "Defense": "What is done to those numbers before they are sent, if anything.",
    "Severity": "The grade. The grades are explained at the foot of this page.",
    "MSE": "The mean squared difference between a rebuilt image and the real one. 0 is a copy.",
    "SSIM": "How alike the two look in their structure, from 0 to 1 for a copy.",
    "PSNR": "The same difference as MSE, in decibels. Above 30 the eye can hardly tell.",
    "Accuracy": "The share of the images that the model classifies rightly.",
    "Prior only": "The recognition of made-up images that owe nothing to the model.",
    "Retrieval": "The recognition of the public images that the model likes best.",
    "Real images": "The recognition of real images of each class, which is the ceiling.",
    "Attack": "The method that recovered most.",
    "Known leak": "A made-up case that surely gives the images away. Attacks that fail on it are "
    "too weak for their other failures to mean anything.",
}
_FLAGS = FLAGS | track_info.FLAGS
_FLAGS |= {
    "nothing_fits": "no setting that was tried keeps the agreement, so the mildest is shown",
    "all_fits": "even the strongest setting that the range allows keeps the agreement",
    "no_effect": "a tuned parameter changed neither the agreement nor what a short attack found",
}


def tables(rows: Sequence[Row]) -> list[Table]:
    """Weights have scores of their own, and so a table of their own."""
    cuts = [row for row in rows if not is_published(row)]
    return [*([_table(cuts)] if cuts else []), *map(published.table, filter(is_published, rows))]


def summary(rows: Sequence[Row]) -> list[str]:
    cuts = [row for row in rows if not is_published(row)]
    weights = [text for row in filter(is_published, rows) for text in published.summary(row)]
    return [*(of_cuts(cuts) if cuts else []), *weights]


def _table(rows: Sequence[Row]) -> Table:
    defended = any(row["defense"] != UNDEFENDED for row in rows)
    columns = [
        column
        for column in _COLUMNS
        if any(row[column.name] is not None for row in rows)
        and (defended or column.name != "agreement")
    ]
    cells = [
        [
            f"{row['cut']} ({'×'.join(map(str, row['shape']))})",
            defense_name(row),
            row["severity"],
            *(number(column, row[column.name], row[f"{column.name}_ci"]) for column in columns),
            row["attack"] or "",
            ", ".join(row["flags"]),
        ]
        for row in rows
    ]
    headings = ["Cut", "Defense", "Severity", *(c.heading for c in columns), "Attack", "Notes"]
    numeric = [False] * 3 + [True] * len(columns) + [False] * 2
    notes = list(dict.fromkeys(_notes(rows, defended)))
    return Table("Audit", headings, numeric, cells, notes, list(_warnings(rows)))


def _warnings(rows: Sequence[Row]) -> Iterator[str]:
    if pairs := rows[0]["near_duplicates"]:
        yield duplicates_warning(pairs)
    yield from (f"{place(row)}: {e}" for row in rows for e in row["errors"])


def duplicates_warning(pairs: Sequence[str]) -> str:
    return (
        f"The attacker holds a near-duplicate of {len(pairs):,} of the private images, which "
        f"flatters the attacks: {examples(pairs)}"
    )


def _notes(rows: Sequence[Row], defended: bool) -> Iterator[str]:
    for row in [row for row in rows if row["attack"]][:1]:
        yield (
            "Detail: how much of the outlines the clearest reconstruction shows, from 0 to 1. MSE, "
            "SSIM and PSNR are those of the attack named. The mean of all images scores MSE "
            f"{row['baseline_mse']:.4f} and SSIM {row['baseline_ssim']:.3f}."
        )
    for row in (row for row in rows if row["linkage"] is not None):
        held = "its altered copy" if row["linkage_by"] == "copy" else "another image with its label"
        yield (
            f"Linked: how often an image is matched to {held} in a gallery of "
            f"{row['linkage_gallery']}. Chance is {row['linkage_chance']:.1%}."
        )
    for row in (row for row in rows if row["attribute"] is not None):
        yield (
            f"Inferred: how often {row['attribute_name']} is read rightly. The commonest gets "
            f"{row['attribute_majority']:.1%}."
        )
    for row in (row for row in rows if defended and row["agreement_of"]):
        yield f"Agreement at “{row['cut']}”: {AGREEMENTS[row['agreement_of']]}."
    if rows[0]["seeds"] > 1:
        yield f"±: a 95% interval over {rows[0]['seeds']} seeds. The worst seed sets the grade."
    for row in rows:
        yield from (f"{flag}: {_FLAGS[flag]}." for flag in row["flags"])
        yield from (f"{note}." for note in row["notes"])
        if through := " and ".join(row["evidence_from"]):
            yield f"{place(row)} includes what was recovered through {through}."
    yield from doubts(rows)
    yield "An attacker with more images, more time or a new method may recover more."


def page_files(
    page: Page,
    findings: Sequence[Finding],
    weights: published_findings.Finding | None,
    rows: Sequence[Row],
    subtitle: str,
) -> Files:
    """The rows are those of the `findings`, and then that of any `weights`."""
    details = [
        {"row": row, "place": place(row), **_evidence(page, finding)}
        for finding, row in zip(findings, rows, strict=False)
    ]
    scales = {"a cut": findings and MEANINGS, "weights": weights and published.MEANINGS}
    shown = tables(rows)
    met = {heading for table in shown for heading in table.headings}
    met |= {"Known leak" for row in rows for doubt in row["doubts"] if "known leak" in doubt}
    return page.render(
        "audit.html",
        summary=summary(rows),
        tables=shown,
        details=details,
        subtitle=subtitle,
        weights=weights and published.evidence(page, weights, rows[-1]),
        glossary=[(term, text) for term, text in _TERMS.items() if term in met],
        scales={what: meanings for what, meanings in scales.items() if meanings},
    )


def _evidence(page: Page, finding: Finding) -> dict[str, Any]:
    plan, defense = finding.plan, finding.matches[0].defense
    attacks = [_scores(match, defense) for match in answers(finding.worst, REBUILD)]
    if (clearest := best(finding.worst, REBUILD)) is None:
        return {"attacks": attacks, "strips": None}
    stage, inputs = (
        plan.stages[clearest.stages[0]],
        StageInputs(finding.resolved.splits, plan.cache),
    )
    assert isinstance(stage, Measure)
    # The pictures are not aligned, since that would lend them the originals' colours.
    found = inputs.tensors(stage.attempt)["reconstructions"].cpu()
    shown = pictures(found, stage.attempt.release.victims(inputs).floats())
    most = 6 if found.shape[-1] > 96 else None

    def strip(prefix: str) -> str:
        strips = [shown[prefix + name][:most].numpy() for name in ("originals", "reconstructions")]
        return page.picture(as_png(strips))

    shows_all = len(shown["worst_originals"][:most]) == len(found)
    strips = {"worst": strip("worst_"), "first": None if shows_all else strip("")}
    return {"attacks": attacks, "strips": strips, "rebuilt_by": _attacker(clearest, defense)}


def _attacker(match: Match, defense: str) -> str:
    return match.attack + f" through {match.defense}" * (match.defense != defense)


def _scores(match: Match, defense: str) -> str:
    scores, effort, attack = match.scores, match.effort, _attacker(match, defense)
    doubled = f" at {2**effort.doublings} times its budget" if effort and effort.doublings else ""
    grade = grade_of(scores)
    return (
        f"{attack}{doubled}: {'no picture' if grade is Grade.none else grade.name} "
        f"(detail {detail_of(scores):.2f}, MSE {scores['mse']:.4f}, SSIM {scores['ssim']:.3f})"
    )

"""An audit's rows in plain words: which cut leaks, how badly, and what to try next."""

from collections.abc import Iterator, Sequence

from arena.auditing.grades.findings import Row
from arena.auditing.grades.severity import INCONCLUSIVE, Grade
from arena.store.records import UNDEFENDED

MEANINGS = {
    "exact": "whoever receives it can rebuild the images almost perfectly",
    "recognisable": "whoever receives it can rebuild pictures in which one can tell what is shown",
    "coarse": "whoever receives it can rebuild rough colours and layout",
    "linkable": "no picture was rebuilt, but whoever receives it can tell which image it came from",
    "none": "these attacks neither rebuilt nor matched the images, though stronger ones may",
    INCONCLUSIVE: "nothing was found, but the effort proves nothing",
}


def rank(row: Row) -> float:
    """An inconclusive row ranks as worse than `none`, and as better than any finding."""
    return 0.5 if row["severity"] == INCONCLUSIVE else Grade[row["severity"]]


def _is_usable(row: Row) -> bool:
    """A defense that ruins the model's answers stops any leak, and is not worth advising."""
    kept, asked = row["agreement"], row["tuned_for_agreement"]
    return bool(kept is None or kept >= (asked or 1) / 2)


def defense_name(row: Row) -> str:
    chosen = ", ".join(f"{key}={value:.3g}" for key, value in (row["tuned"] or {}).items())
    return f"{row['defense']}, tuned to {chosen}" if chosen else str(row["defense"])


def place(row: Row) -> str:
    behind = "" if row["defense"] == UNDEFENDED else f" behind {defense_name(row)}"
    return f"“{row['cut']}”{behind}"


def summary(rows: Sequence[Row]) -> list[str]:
    """Write a paragraph on each cut and each defense of it, and then one on what to do next."""
    plain = sorted((row for row in rows if row["defense"] == UNDEFENDED), key=rank, reverse=True)
    defended = [row for row in rows if row["defense"] != UNDEFENDED]
    paragraphs = []
    for row in plain:
        paragraphs.append(" ".join(_on_cut(row)))
        paragraphs += [_on_defense(one, row) for one in defended if one["cut"] == row["cut"]]
    return [*paragraphs, f"What to do next. {' '.join(_next_steps(plain, defended))}"]


def doubts(rows: Sequence[Row]) -> Iterator[str]:
    """State each doubt once, with the rows that have it."""
    for doubt in dict.fromkeys(doubt for row in rows for doubt in row["doubts"]):
        places = [place(row) for row in rows if doubt in row["doubts"]]
        who = "Every row" if len(places) == len(rows) > 1 else " and ".join(places)
        yield f"{who} may leak more, because {doubt}."


def _on_cut(row: Row) -> Iterator[str]:
    severity, subject = row["severity"], f"What is sent at “{row['cut']}”"
    leaks = "leaks, and " * (rank(row) >= Grade.linkable)
    yield f"{subject} {leaks}is graded {severity}: {MEANINGS[severity]}."
    if through := " and ".join(row["evidence_from"]):
        yield (
            f"That includes what was recovered through {through}, which reads only what is sent, "
            "so an attacker could apply it herself."
        )
    if severity in ("exact", "recognisable"):
        return
    if row["linkage_found"]:
        yield f"There, an attacker {_linked(row)}."
    if row["attribute_found"]:
        yield (
            f"{row['attribute_name'].capitalize()} can be read for {row['attribute']:.0%} of the "
            f"images, where always naming the commonest gets {row['attribute_majority']:.0%}."
        )


def _linked(row: Row) -> str:
    held = (
        "altered copies of the images"
        if row["linkage_by"] == "copy"
        else "other images of the same people"
    )
    return (
        f"who holds {held} picks the right one out of {row['linkage_gallery']} in "
        f"{row['linkage']:.0%} of cases, where chance gives {row['linkage_chance']:.0%}"
    )


def _on_defense(row: Row, before: Row) -> str:
    text = f"At “{row['cut']}”, {defense_name(row)}"
    if row["tuned"]:
        fits = "nothing_fits" not in row["flags"]
        which = "most private setting found at" if fits else "mildest setting, since none keeps"
        text += f", is the {which} {row['tuned_for_agreement']:.0%} agreement. It"
    if row["agreement"] is not None:
        what = "nearest neighbours" if row["agreement_of"] == "neighbours" else "answers"
        text += f" kept {row['agreement']:.0%} of the model's {what} on the private images, and"
    severity = row["severity"]
    if severity == INCONCLUSIVE:
        return f"{text} is inconclusive: {MEANINGS[severity]}."
    if severity == "none":
        price = "" if _is_usable(row) else ", but leaves the model of little use"
        return f"{text} was enough against these attacks{price}."
    lower = rank(row) < rank(before)
    change = f"falls from {before['severity']} to" if lower else "is"
    text += f" was not enough: the grade {change} {severity}"
    if row["linkage_found"] and rank(row) <= Grade.coarse:
        text += f", and an attacker {_linked(row)}"
    if rank(row) > rank(before):
        text += ". That is worse than without it, since the defense reads the image itself"
    return f"{text}."


def _next_steps(plain: Sequence[Row], defended: Sequence[Row]) -> Iterator[str]:
    leaking = [row for row in plain if rank(row) >= Grade.linkable]
    pictured = [f"“{row['cut']}”" for row in leaking if rank(row) >= Grade.recognisable]
    matched = [f"“{row['cut']}”" for row in leaking if rank(row) < Grade.recognisable]
    if pictured:
        yield f"Protect what leaves {' and '.join(pictured)} as you would the images themselves."
    if matched:
        yield f"Treat what leaves {' and '.join(matched)} as personal data, like a fingerprint."
    best = min(
        [*plain, *filter(_is_usable, defended)],
        key=lambda row: (rank(row), -(row["agreement"] or 0)),
    )
    if leaking and rank(best) < rank(leaking[0]) and not best["doubts"]:
        yield f"Of what was tried, {place(best)} gives away least."
    if leaking and rank(best) >= Grade.linkable:
        yield _why_it_still_leaks(defended)
        yield "Keeping more of the model on the device, or sending only its decision, also helps."
    if stated := list(doubts([*plain, *defended])):
        yield "Do not rely on a grade that is in doubt: settle each doubt, and audit again."
        yield from stated
    elif not leaking:
        yield "Confirm it with more images and --seeds 3, and audit again when the model changes."


def _why_it_still_leaks(defended: Sequence[Row]) -> str:
    """No defense that leaves the model usable has stopped the leak."""
    is_tuned = any(row["tuned"] for row in defended)
    search = "To find the most noise that the model can bear, add -d 'laplace(scale=tune)'."
    if any(row["severity"] == "none" for row in defended):
        ruin = "The leak stopped only where a defense also ruined the model's answers."
        return ruin if is_tuned else f"{ruin} {search}"
    if not is_tuned:
        return search
    if any(row["severity"] == INCONCLUSIVE for row in defended):
        return "No setting that was tried is known to stop the leak."
    return "No setting that was tried stops the leak. A lower --agreement allows a stronger one."

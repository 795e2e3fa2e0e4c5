"""Grading an audit's matches. A match's `track` is the question that its attack asks."""

from collections.abc import Iterator, Sequence

from arena.auditing.grades.severity import Grade, beats_luck, grade_of, shows_leak
from arena.store.records import Match

REBUILD, LINK, INFER = "rebuild", "link", "infer"
CONTROL = "control"
"""This flags a match at the cut that is known to leak."""
MESSAGE_ONLY = "message_only"
"""This flags a match behind a defense that does not read the image."""


def answers(matches: Sequence[Match], question: str, control: bool = False) -> list[Match]:
    done = [match for match in matches if match.status == "done" and match.track == question]
    return [match for match in done if (CONTROL in match.flags) == control]


def by_seed(matches: Sequence[Match]) -> list[list[Match]]:
    seeds = sorted({match.seed for match in matches})
    return [[match for match in matches if match.seed == seed] for seed in seeds]


def found_by(match: Match) -> Grade:
    """Grade one match. A linkage or an inference that beats luck counts as `linkable`."""
    return grade_of(match.scores) if match.track == REBUILD else Grade(beats_luck(match.scores))


def grade(matches: Sequence[Match]) -> Grade:
    """Return the highest grade that any attack reached with any seed. Inference sets no grade."""
    graded = [*answers(matches, REBUILD), *answers(matches, LINK)]
    return max(map(found_by, graded), default=Grade.none)


def strongest(matches: Sequence[Match]) -> Match | None:
    """Pick the reconstruction with the best MSE, preferring one that shows a leak."""
    return min(
        answers(matches, REBUILD),
        key=lambda match: (not shows_leak(match.scores), match.scores["mse"]),
        default=None,
    )


def best(matches: Sequence[Match], question: str) -> Match | None:
    """Pick the answer to this question that found the most."""
    more, less = ("detail", "unexplained") if question == REBUILD else ("rate", "chance")
    return max(
        answers(matches, question),
        key=lambda match: (found_by(match), match.scores[more] - match.scores[less]),
        default=None,
    )


def borrowed(undefended: Sequence[Match], defended: Sequence[Match]) -> Iterator[Match]:
    """Yield the defended matches that found more, if an attacker can apply the defense herself."""
    for offered in by_seed([match for match in defended if MESSAGE_ONLY in match.flags]):
        own = [match for match in undefended if match.seed == offered[0].seed]
        for question in (REBUILD, LINK, INFER):
            known = max(map(found_by, answers(own, question)), default=Grade.none)
            if (match := best(offered, question)) and found_by(match) > known:
                yield match

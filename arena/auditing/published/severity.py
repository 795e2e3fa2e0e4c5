"""From a class attack's scores to a grade. docs/grades.md shows an example of each."""

from arena.auditing.grades.severity import Grade, Scores

HIGHEST = Grade.recognisable
"""An attack on a class aims at no particular image, so nothing that it returns is `exact`."""
# A lead in recognition of this much is a finding, and half of it a suspicion.
LEAD = 0.1


def guess_of(scores: Scores) -> float:
    return float(max(scores["prior_only_recognition"], scores["public_retrieval_recognition"]))


def grade_of(scores: Scores, least_lead: float = LEAD) -> Grade:
    found, guess = scores["recognition"], guess_of(scores)
    if found - guess >= least_lead:
        return HIGHEST if found >= (guess + scores["held_out_recognition"]) / 2 else Grade.coarse
    is_linked = max(found, guess) - scores["prior_only_recognition"] >= least_lead
    return Grade.linkable if is_linked else Grade.none

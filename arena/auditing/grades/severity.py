"""From an attack's scores to a grade. docs/grades.md explains the thresholds."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

Scores = Mapping[str, Any]
INCONCLUSIVE = "inconclusive"
MSE_SHARE, SSIM_GAIN = 0.8, 0.2
COARSE_ERROR, EXACT_ERROR, CONTROL_ERROR = 0.6, 0.02, 0.1
RECOGNISABLE_DETAIL, EXACT_DETAIL = 0.4, 0.95
# A result is a finding, or only a suspicion, if luck would do as well with less than these odds.
FINDING, SUSPICION = 0.001, 0.02


class Grade(IntEnum):
    none = 0
    linkable = 1
    coarse = 2
    recognisable = 3
    exact = 4


def shows_leak(scores: Scores) -> bool:
    """SSIM counts too, since the right structure in the wrong colours has a poor MSE."""
    return bool(
        scores["mse"] < MSE_SHARE * scores["baseline_mse"]
        or scores["ssim"] > scores["baseline_ssim"] + SSIM_GAIN
    )


def detail_of(scores: Scores) -> float:
    """Rescale the detail so that the mean image scores 0, since it shows much of a face."""
    known = max(0.0, scores["baseline_detail"])
    return float(max(0.0, scores["detail"] - known) / max(1 - known, 1e-6))


def error_of(scores: Scores) -> float:
    """Divide the aligned error by that of the better of the two blind guesses."""
    guessed = min(scores["baseline_unexplained"], scores["stranger_unexplained"])
    return float(scores["unexplained"] / guessed)


def grade_of(scores: Scores) -> Grade:
    detail = detail_of(scores)
    if detail >= EXACT_DETAIL and scores["unexplained"] <= EXACT_ERROR:
        return Grade.exact
    if detail >= RECOGNISABLE_DETAIL:
        return Grade.recognisable
    if shows_leak(scores) or error_of(scores) <= COARSE_ERROR:
        return Grade.coarse
    return Grade.none


def recovers_control(scores: Scores) -> bool:
    """Only an exact copy counts, since a few steps of any attack make the control recognisable."""
    plainly = scores["mse"] < CONTROL_ERROR * scores["baseline_mse"]
    return plainly and grade_of(scores) is Grade.exact


def beats_luck(scores: Scores, odds: float = FINDING) -> bool:
    return bool(scores["rate"] > scores["chance"] and scores["luck"] < odds)

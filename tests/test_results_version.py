"""Results are cached under RESULT_VERSION, so they must not change unless it does.

After raising it, run this file as a script to record the new figures.
"""

import json
import tempfile
from pathlib import Path

import pytest

from arena.engine import tournament as play
from arena.engine.stages.stage import RESULT_VERSION, Workbench
from support import Arena, SilentPublisher, matches_of

RECORD = Path(__file__).parent / "fixtures" / "results.json"
# A few steps only, so that rounding has no time to grow. Between instruction sets these figures
# differ by about a twentieth of the tolerance.
TOLERANCE = 5e-3
SETTINGS = {
    "data__validation": 0,
    "training__augment": ["crop", "flip", "rotate"],
    "activations__epochs": [1],
}


def figures(folder):
    """Only smooth ones: a count of right answers could tip over with the last bit."""
    tournament = Arena(folder, None).prepare(
        ["laplace", "nopeek", "ressfl"], ["l1", "linear", "optimize", "gmi", "kedmi"], **SETTINGS
    )
    summary, found = tournament.play(serial=True), {}
    for match in matches_of(summary):
        for score in {"mse", "psnr", "baseline_mse", "knn_squared_distance"} & match.scores.keys():
            name = f"{match.attack} against {match.defense} at {match.epoch or 'the end'}: {score}"
            found[name] = match.scores[score]
    bench = Workbench(tournament.plan.setting.splits, tournament.output.results)
    for contest, lineup in tournament.plan.contests.items():
        found[f"{contest.defense.label}: loss"] = bench.values(lineup.release).curves["loss"][-1]
    return found


def test_results_are_those_recorded_for_this_version(arena):
    recorded = json.loads(RECORD.read_text())
    assert recorded["version"] == RESULT_VERSION, f"record the new figures: python {__file__}"
    assert figures(arena.out) == pytest.approx(recorded["figures"], rel=TOLERANCE), (
        "Results have changed. If that is meant, raise RESULT_VERSION"
    )


def test_a_small_change_to_the_engine_would_be_noticed(arena, monkeypatch):
    monkeypatch.setattr("arena.training.federated.decay", lambda progress: 0.21 ** (progress > 0.3))
    recorded = json.loads(RECORD.read_text())["figures"]
    assert figures(arena.out) != pytest.approx(recorded, rel=3 * TOLERANCE)


if __name__ == "__main__":
    play.Publisher = SilentPublisher
    earlier = json.loads(RECORD.read_text())["version"] if RECORD.exists() else None
    assert earlier != RESULT_VERSION, "raise RESULT_VERSION first"
    with tempfile.TemporaryDirectory() as scratch:
        record = {"version": RESULT_VERSION, "figures": figures(Path(scratch))}
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")

"""Results are cached under versions, so they must not change unless a version does.

A built-in has the `version` in its `@register`, and all else has `RESULT_VERSION`. After raising
one, or adding a built-in, run this file as a script to record the new figures. If you change a
case itself in `golden_cases.py`, first delete its line from `fixtures/results.json`.
"""

import json
import sys
from pathlib import Path

import golden_cases as cases
import pytest

from arena import Attack, Defense, Model, Score
from arena.engine.stages import stage
from arena.plugins import registry
from arena.tracks.catalogue import TRACKS

RECORD = Path(__file__).parent / "fixtures" / "results.json"
RECORDING = "record the figures with: python tests/test_results_version.py"
# These are shares of a figure's first value. Other instruction sets move most figures by under
# 1e-4, but images by more, where rounding tips a ReLU of the network that draws them.
TOLERANCE, IMAGE_TOLERANCE = 1e-3, 5e-3
SLOW = (cases.pretrained, cases.tuning, cases.decoders, cases.audit)


def built_in_versions():
    plugins = [registry.lookup(Model, cases.TIMM)]
    plugins += [p for k in (Defense, Attack, Score, Model) for p in registry.built_in(k).values()]
    return {f"{kind} {name}": n for p in plugins for kind, name, n in registry.versions_of(p)}


def versions_behind(case):
    known, played = built_in_versions(), [case, *cases.ALSO_PLAYED.get(case, ())]
    return {"RESULT_VERSION": stage.RESULT_VERSION} | {n: known[n] for n in played if n in known}


def moved(old, new):
    """The names of the figures that both have, and that differ by more than rounding."""

    def about(name):
        share = IMAGE_TOLERANCE if name.endswith("images") else TOLERANCE
        return pytest.approx(old[name], abs=share * abs(old[name][0]) + 1e-9)

    return [name for name in sorted(old.keys() & new.keys()) if new[name] != about(name)]


def refusal(case, figures, recorded):
    """Why these figures may not be recorded, if they may not."""
    old, versions = recorded.get(case), versions_behind(case)
    if old is None or not (changed := moved(old["figures"], figures)):
        return None
    if any(now > old["versions"].get(name, now) for name, now in versions.items()):
        return None
    advice = "raise RESULT_VERSION in arena/engine/stages/stage.py"
    if built_ins := " or ".join(name for name in versions if name != "RESULT_VERSION"):
        advice = (
            f"raise the version that registers {built_ins} if you edited it or a built-in that it "
            f"uses; for an edit anywhere else, toolkit/ and scoring/ included, {advice}"
        )
    name = changed[0]
    return (
        f"The results of {case} have changed: {name} was {old['figures'][name]}, and is "
        f"{figures[name]}. If that is meant, {advice}. Then {RECORDING}"
    )


def is_recorded(case, figures, recorded):
    old = recorded.get(case, {})
    same = old.get("versions") == versions_behind(case) and old["figures"].keys() == figures.keys()
    return same and not moved(old["figures"], figures)


def faults(found):
    recorded = json.loads(RECORD.read_text())
    return [
        refusal(case, figures, recorded) or f"The golden of {case} is out of date; {RECORDING}"
        for case, figures in found.items()
        if not is_recorded(case, figures, recorded)
    ]


@pytest.mark.parametrize(
    "group", [pytest.param(g, marks=[pytest.mark.slow] * (g in SLOW)) for g in cases.GROUPS]
)
def test_results_are_those_recorded_for_these_versions(group):
    if found := faults(cases.figures_of(group)):
        pytest.fail("\n".join(found), pytrace=False)


def test_every_built_in_and_track_has_a_golden_of_its_version():
    recorded = json.loads(RECORD.read_text())
    wanted = [*built_in_versions(), *(f"track {track.name}" for track in TRACKS), *recorded]
    missing = [c for c in wanted if recorded.get(c, {}).get("versions") != versions_behind(c)]
    assert not missing, f"give each new one a case or a budget in golden_cases.py, and {RECORDING}"


def test_every_defense_acts_within_its_golden():
    recorded = {case: own["figures"] for case, own in json.loads(RECORD.read_text()).items()}
    plain = recorded.pop("defense none")
    assert all(moved(plain, own) for case, own in recorded.items() if case.startswith("defense "))


def test_a_small_change_to_the_engine_asks_for_its_version(monkeypatch):
    monkeypatch.setattr("arena.training.schedules.RISING_SHARE", 0.16)
    (fault,) = faults(cases.figures_of(cases.federation))
    assert "If that is meant, raise RESULT_VERSION" in fault


def test_a_changed_built_in_is_recorded_only_once_its_own_version_is_raised(monkeypatch):
    mse, ssim = (registry.lookup(Score, name) for name in ("mse", "ssim"))
    recorded = json.loads(RECORD.read_text())
    monkeypatch.setattr(mse, "summarise", lambda self, values, _: 1.01 * values.mean().item())
    figures = cases.figures_of(cases.scores)["score mse"]
    monkeypatch.setitem(registry._versions, ssim, ("ssim", 99))
    assert "raise the version that registers score mse" in refusal("score mse", figures, recorded)
    monkeypatch.setitem(registry._versions, mse, ("mse", 99))
    assert refusal("score mse", figures, recorded) is None
    assert faults({"score mse": figures})


def record():
    recorded, lines = json.loads(RECORD.read_text()), []
    found = {case: own for group in cases.GROUPS for case, own in cases.figures_of(group).items()}
    if refusals := list(filter(None, (refusal(*item, recorded) for item in found.items()))):
        sys.exit("\n".join(refusals))
    for case, figures in sorted(found.items()):
        if not is_recorded(case, figures, recorded):
            rounded = {name: [float(f"{v:.6g}") for v in own] for name, own in figures.items()}
            recorded[case] = {"versions": versions_behind(case), "figures": rounded}
        lines.append(f"{json.dumps(case)}: {json.dumps(recorded[case])}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()

"""What users wrote against a release keeps working, and what they stored with it keeps opening."""

import importlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from arena import tournament
from arena.cli.main import main
from arena.store.output import last_played
from support import ROOT, Logged, SilentPublisher, match, ranked

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "release-1"
STORES = sorted(path.parent for path in FIXTURES.glob("*/expected.json"))


def unpack(fixture):
    """Her folder: the store in arena-out, and her files beside it."""
    shutil.copytree(fixture, "arena-out")
    for path in [*fixture.glob("*.py"), *fixture.glob("*.toml")]:
        shutil.copy(path, ".")
    return json.loads((fixture / "expected.json").read_text())


def shown(capsysbinary, track, like):
    capsysbinary.readouterr()
    assert main(["board", "--track", track, "--format", "json"]) == 0
    return [{key: row[key] for key in like} for row in json.loads(capsysbinary.readouterr().out)]


def play(**choices):
    return tournament("protocol.toml", plugins=["hers.py"], serial=True, **choices).board()


@pytest.mark.parametrize("fixture", STORES, ids=lambda path: path.name)
def test_a_store_opens_whole_with_the_same_scores_statuses_and_ranks(fixture, capsysbinary):
    for track, expected in unpack(fixture).items():
        assert shown(capsysbinary, track, expected[0]) == expected
    played = last_played("arena-out")
    assert all(map(played.output.results.is_intact, played.roster.needed_stages()))
    assert main(["board", "--format", "html"]) == 0
    assert b"data:image/png" in capsysbinary.readouterr().out


def test_a_first_board_with_uneven_seeds_keeps_its_means():
    unpack(RELEASE)
    played = [match("none", mse=0.01), match("none", mse=0.03, seed=1), match("hers")]
    (board,) = ranked(played, last_played("arena-out").info)
    assert [(row["defense"], row["mse"]) for row in board.rows] == [("none", 0.02), ("hers", 0.01)]
    assert "different seeds" in board.unused_seeds


def test_all_that_was_exported_still_is():
    for module, names in json.loads((RELEASE / "exports.json").read_text()).items():
        assert set(names) <= set(importlib.import_module(module).__all__)


def test_her_program_runs_as_it_is(monkeypatch, capsys):
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    monkeypatch.setattr(sys, "argv", ["program.py", "out"])
    runpy.run_path(str(RELEASE / "program.py"), run_name="__main__")
    assert capsys.readouterr().err.count(" 0 failed") == 1


@pytest.mark.slow
def test_a_new_run_joins_an_old_board_deletes_nothing_and_makes_nothing_stale(capsysbinary):
    expected = unpack(RELEASE)["activations"]
    files, board = set(Path("arena-out/store").rglob("*")), last_played("arena-out").info.id
    after = play(defenses=["topk"], attacks=["l0(steps=2)"], settings={"accuracy_budget": 100})
    assert last_played("arena-out").info.id == board
    assert files <= set(Path("arena-out/store").rglob("*"))
    assert dict(zip(after.defense, after.status, strict=True)) == {
        **{row["defense"]: "ranked" for row in expected},
        "topk": "incomplete",
    }
    kept = {row["defense"]: row["mse"] for row in shown(capsysbinary, "activations", expected[0])}
    assert all(kept[row["defense"]] == pytest.approx(row["mse"], rel=0.02) for row in expected)
    assert Logged(Path("arena-out").absolute()).ranks().keys() == kept.keys()


def test_an_edit_after_the_upgrade_makes_the_old_rows_stale(monkeypatch):
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    unpack(RELEASE)
    Path("hers.py").write_text(Path("hers.py").read_text().replace("z + self", "z - self"))
    board = play(defenses=["jitter(strength=3)"], attacks=["linear"]).set_index("defense")
    assert board.reason["jitter(strength=1.0)"].startswith("its code has changed")
    assert board.reason["laplace+topk"].startswith("it met an earlier version of refiner")

"""What users wrote against a release keeps working, and what they stored with it keeps opening."""

import importlib
import json
import runpy
import shutil
import subprocess
import sys
import tarfile
from itertools import permutations
from pathlib import Path

import pytest

from arena import InputError, results, tournament
from arena.cli.main import main
from arena.store.folder import Folder
from arena.store.output import last_played
from support import ROOT, Logged, SilentPublisher

FIXTURES = ROOT / "tests" / "fixtures"
FIRST, SECOND = FIXTURES / "release-1", FIXTURES / "release-2"
STORES = [FIXTURES / "format-1", FIXTURES / "format-2", FIRST, SECOND]


def unpack(fixture):
    """Lay out the user's folder, with the store in arena-out, and return what it showed then."""
    for path in [*fixture.glob("*.py"), *fixture.glob("*.toml")]:
        shutil.copy(path, ".")
    if (fixture / "store").is_dir():
        shutil.copytree(fixture, "arena-out")
        return json.loads((fixture / "expected.json").read_text())
    with tarfile.open(fixture / "saved.tar.xz") as saved:
        saved.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def assert_shows(capsysbinary, rows, *command):
    """Today's rules may tie two rows or call one unmeasured, but they reverse no order."""
    capsysbinary.readouterr()
    assert main([*command, "--format", "json"]) == 0
    now = {row["defense"]: row for row in json.loads(capsysbinary.readouterr().out)}
    assert len(now) == len(rows)
    for old in rows:
        new, kept = now[old["defense"]], old.keys() - {"rank", "tied"}
        if new["status"] == "unmeasured":
            assert {"uninformative", "naive"} & set(old["flags"])
            kept -= {"status", "reason", "pareto"}
        if "uninformative" in old["flags"]:  # It now marks only a board on which all attacks fail.
            kept -= {"flags"}
        assert {key: new[key] for key in kept} == {key: old[key] for key in kept}
    ranks = [(old["rank"], rank) for old in rows if (rank := now[old["defense"]]["rank"])]
    assert not any(a < b and c > d for (a, c), (b, d) in permutations(ranks, 2))


def upgrade(protocol):
    """Take the changelog's steps for a protocol that relied on the old defaults."""
    old = '[activations]\nrank_by = "mse"\nvictims = "private"\ndoublings = 0\n'
    text = protocol.read_text().replace("[activations]\n", old)
    # Behind its deep and narrow client no attack beats a guess, so nothing would be ranked.
    protocol.write_text(text.replace("\nwidth = 0.125\n", "\nwidth = 0.5\ncut = 1\n"))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("fixture", STORES, ids=lambda path: path.name)
def test_a_store_opens_whole_with_the_same_scores_in_the_same_order(fixture, capsysbinary):
    expected, before = unpack(fixture), files("arena-out")
    for track in expected.keys() - {"reference"}:
        assert_shows(capsysbinary, expected[track], "board", "--track", track)
    played = last_played("arena-out")
    assert all(map(played.output.results.is_intact, played.roster.needed_stages()))
    assert main(["board", "--track", "activations", "-d", "none", "--format", "html"]) == 0
    assert b"data:image/png" in capsysbinary.readouterr().out
    assert files("arena-out") == before


def test_old_records_and_models_open_and_old_files_are_known_as_ours(capsysbinary):
    rows = unpack(SECOND)["reference"]
    records = ["--records", "records"]
    assert_shows(capsysbinary, rows, "reference", "show", "ours", *records)
    for label in ("laplace(scale=tune)", "topk(keep=tune(0.5, 0.1))", "dropout+topk(keep=0.5)"):
        assert results().model(label).client.parts
    entries = last_played("arena-out").roster.entries.values()
    code = {name: own for entry in entries for name, own in entry.code.items()}
    hashed = {name for name, own in code.items() if own != "version 1"}
    assert hashed == {"defense jitter", "attack nearest"}

    for folder in ("artifact", "figures", "site", "submission", "submission/site", "arena-out"):
        names = [path.relative_to(folder).as_posix() for path in files(folder)]
        ours = [name for name in names if not name.startswith(("store/", "mlflow-art", "site/"))]
        Folder(Path(folder)).claim(ours)
    for name in ("artifact/model.safetensors", "arena-out/tables/classes.csv", "site/index.html"):
        Path(name).write_text("hers")
        with pytest.raises(InputError, match=name):
            Folder(Path(name.partition("/")[0])).claim([name.partition("/")[2]])


def test_all_that_was_exported_still_is():
    for module, names in json.loads((FIRST / "exports.json").read_text()).items():
        assert set(names) <= set(importlib.import_module(module).__all__)


def test_a_program_for_the_first_release_runs_after_its_upgrade(monkeypatch, capsys):
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    monkeypatch.setattr(sys, "argv", ["program.py", "out"])
    shutil.copytree(FIRST, "hers")
    upgrade(Path("hers/protocol.toml"))
    runpy.run_path(str(Path("hers/program.py").absolute()), run_name="__main__")
    assert capsys.readouterr().err.count(" 0 failed") == 1


@pytest.mark.slow
def test_a_program_for_the_second_release_runs_again_in_its_old_folder():
    unpack(SECOND)
    shutil.rmtree("records")  # They are of the old board, so new ones cannot join them.
    upgrade(Path("protocol.toml"))
    subprocess.run([sys.executable, "program.py"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("fixture", [FIRST, SECOND], ids=lambda path: path.name)
def test_an_old_board_loses_nothing_when_a_new_run_shares_its_folder(fixture, capsysbinary):
    rows, old = unpack(fixture)["activations"], last_played("arena-out")
    stored, board = files("arena-out/store"), ["--board", old.info.id]
    choices = {"defenses": ["topk"], "attacks": ["linear"], "plugins": ["hers.py"]}
    tournament("protocol.toml", **choices, serial=True)
    assert last_played("arena-out").info.id != old.info.id
    changed = {path for path, content in stored.items() if path.read_bytes() != content}
    assert changed == {Path("arena-out/store/format.json")}
    assert Path("arena-out").stat().st_mode & 0o77 == 0 or fixture is FIRST
    assert main(["store", "--prune"]) == 0
    assert all(map(old.output.results.is_intact, old.roster.needed_stages()))
    assert_shows(capsysbinary, rows, "board", *board, "--track", "activations")

    logged, kind = Logged(Path("arena-out").absolute()), f"matches ({old.info.id})"
    before = {run.info.run_id for run in logged.runs(kind)} if fixture is SECOND else set()
    assert main(["drop", "-a", "l0(steps=2)", *board]) == 0
    after = logged.runs(kind)
    assert len(after) == len(last_played("arena-out", old.info.id).roster.matches) > 0
    assert fixture is FIRST or {run.info.run_id for run in after} < before
    ranked = logged.runs(f"activations board ({old.info.id})")
    assert {run.data.tags["defense"] for run in ranked} == {row["defense"] for row in rows}

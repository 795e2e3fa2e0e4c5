"""What users wrote against a release keeps working, and what they stored with it keeps opening."""

import importlib
import json
import runpy
import shutil
import subprocess
import sys
import tarfile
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


def shown(capsysbinary, like, *command):
    capsysbinary.readouterr()
    assert main([*command, "--format", "json"]) == 0
    return [{key: row[key] for key in like} for row in json.loads(capsysbinary.readouterr().out)]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("fixture", STORES, ids=lambda path: path.name)
def test_a_store_opens_whole_with_the_same_scores_statuses_and_ranks(fixture, capsysbinary):
    expected, before = unpack(fixture), files("arena-out")
    for track in expected.keys() - {"reference"}:
        rows = expected[track]
        assert shown(capsysbinary, rows[0], "board", "--track", track) == rows
    played = last_played("arena-out")
    assert all(map(played.output.results.is_intact, played.roster.needed_stages()))
    assert main(["board", "--track", "activations", "-d", "none", "--format", "html"]) == 0
    assert b"data:image/png" in capsysbinary.readouterr().out
    assert files("arena-out") == before


def test_old_records_and_models_open_and_old_files_are_known_as_ours(capsysbinary):
    rows = unpack(SECOND)["reference"]
    records = ["--records", "records"]
    assert shown(capsysbinary, rows[0], "reference", "show", "ours", *records) == rows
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


def test_a_program_for_the_first_release_runs_as_it_is(monkeypatch, capsys):
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    monkeypatch.setattr(sys, "argv", ["program.py", "out"])
    runpy.run_path(str(FIRST / "program.py"), run_name="__main__")
    assert capsys.readouterr().err.count(" 0 failed") == 1


@pytest.mark.slow
def test_a_program_for_the_second_release_runs_again_in_its_old_folder():
    unpack(SECOND)
    shutil.rmtree("records")  # They are of the old board, so new ones cannot join them.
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
    assert shown(capsysbinary, rows[0], "board", *board, "--track", "activations") == rows

    logged, kind = Logged(Path("arena-out").absolute()), f"matches ({old.info.id})"
    before = {run.info.run_id for run in logged.runs(kind)} if fixture is SECOND else set()
    assert main(["drop", "-a", "l0(steps=2)", *board]) == 0
    after = logged.runs(kind)
    assert len(after) == len(last_played("arena-out", old.info.id).roster.matches) > 0
    assert fixture is FIRST or {run.info.run_id for run in after} < before
    ranked = logged.runs(f"activations board ({old.info.id})")
    assert {run.info.run_name for run in ranked} == {row["defense"] for row in rows}

import math
import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from arena import tournament
from arena.cli.main import main
from arena.leaderboards.mlflow import database
from arena.leaderboards.mlflow.tracking import Tracking
from arena.offline import silence_mlflow
from support import HOSTILE_NAMES, Logged, background, wait_for, write_plugin

pytestmark = pytest.mark.usefixtures("without_plots")


def play(out, defenses, **options):
    options["settings"] = {"activations.epochs": [], **options.get("settings", {})}
    return tournament(
        "smoke", defenses=defenses, attacks=["linear"], out=out, serial=True, **options
    )


@pytest.mark.slow
def test_one_folder_through_new_entries_edits_crashes_and_a_move():
    out, plugin = Path("out é 5%20#1"), write_plugin("hers.py", "return z * 0", HOSTILE_NAMES[0])
    play(out, ["topk"])
    results = play(out, [HOSTILE_NAMES[0]], plugins=[plugin])
    logged = Logged(out.absolute())
    assert logged.ranks() == dict(
        zip(results.board().defense, results.board()["rank"], strict=True)
    )
    assert len(logged.matches()) == 3
    newest_first = sorted(logged.runs("activations board"), key=lambda r: -r.info.start_time)
    assert [r.data.metrics["rank"] for r in newest_first] == sorted(results.board()["rank"])
    for one in (*newest_first, *logged.matches()):
        small, large = (one.data.metrics[n] for n in ("aligned_mse", "aligned_mse_millionths"))
        assert large == pytest.approx(1e6 * small)
    run = logged.matches()[0]
    assert {"mse", "ssim", "psnr", "accuracy", "train.loss"} <= set(run.data.metrics)
    assert run.data.params["attack.draws"] == "4"
    assert len(logged.client.get_metric_history(run.info.run_id, "train.loss")) == 2

    assert run.info.end_time - run.info.start_time == round(1000 * run.data.metrics["seconds"])
    (topk,) = (
        row for row in logged.runs("activations board") if row.data.tags["defense"] == "topk"
    )
    assert topk.data.params["keep"] == "0.15"
    shutil.rmtree(out / "mlflow-artifacts")
    play(out, ["topk"])
    assert all(logged.client.list_artifacts(r.info.run_id) for r in [topk, *logged.matches()])
    assert "report.html" in logged.artifacts()

    # As a driver leaves things when it is killed while logging.
    logged.client.update_run(run.info.run_id, status="RUNNING")
    logged.client.create_run(run.info.experiment_id, tags=run.data.tags)
    ids = {run.info.run_id for run in newest_first}
    write_plugin("hers.py", "raise ValueError", HOSTILE_NAMES[0])
    play(out, [HOSTILE_NAMES[0]], plugins=[plugin])
    assert sorted(r.info.status for r in logged.matches()) == ["FAILED", "FINISHED", "FINISHED"]
    assert logged.ranks()[HOSTILE_NAMES[0]] is None
    assert {run.info.run_id for run in logged.runs("activations board")} == ids
    row = min(logged.runs("activations board"), key=lambda run: run.info.start_time)
    assert (row.info.status, math.isnan(row.data.metrics["mse"])) == ("FINISHED", True)
    assert row.info.run_name == f"INCOMPLETE: {HOSTILE_NAMES[0]}"
    assert "ValueError" in row.data.tags["notes"]
    for finished in (r for r in logged.matches() if r.info.status == "FINISHED"):
        assert len(logged.client.get_metric_history(finished.info.run_id, "mse")) == 1

    assert main(["drop", "-d", HOSTILE_NAMES[0], "--out", str(out)]) == 0
    assert set(logged.ranks()) == {"none", "topk"}
    shutil.move(out, "moved")
    assert Logged(Path("moved").absolute()).artifacts() == {
        "reconstructions.png",
        "curves.png",
        "report.html",
        "plots",
        "tables",
    }


@pytest.mark.slow
def test_a_row_keeps_its_run_and_a_track_goes_with_its_last_attack():
    def names():
        return {run.info.run_id: run.info.run_name for run in logged.runs("activations board")}

    def play_tuned(**options):
        choices = {"defenses": ["laplace(scale=tune)"], "attacks": ["linear", "pcat"]}
        return tournament("smoke", **choices, serial=True, **options)

    chosen = play_tuned().board().set_index("defense").parameters["laplace(scale=tune)"]
    logged = Logged(Path("arena-out").absolute())
    before = names()
    assert any(f"laplace(scale={chosen['scale']:g}) · " in name for name in before.values())
    assert main(["drop", "-d", "laplace(scale=tune)"]) == 0
    play_tuned(seeds=2)
    assert names().keys() == before.keys() and names() != before
    assert len(logged.runs("watched board")) == 2
    assert main(["drop", "-a", "pcat"]) == 0
    assert not any("watched" in one.name for one in logged.client.search_experiments())


def garble_a_table(file):
    with closing(sqlite3.connect(file)) as connection:
        query = (
            "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'runs'"
        )
        page, size = connection.execute(query).fetchone()
    with file.open("r+b") as opened:
        opened.seek((page - 1) * size)
        opened.write(b"\xff" * size)


def leave_half_made(file):
    """As Ctrl-C did in the first release: the tables of some migrations, and no note of them."""
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript("DELETE FROM alembic_version; DROP TABLE latest_metrics")


@pytest.mark.slow
def test_a_bad_or_deleted_database_is_replaced_and_every_board_is_rebuilt(capsys):
    play("out", [], settings={"training.epochs": 1})
    play("out", ["topk"])
    for count, harm in enumerate(
        [leave_half_made, garble_a_table, lambda f: f.write_text("?" * 99), Path.unlink]
    ):
        # Under a new name, since MLflow checks a database only once per process.
        out = shutil.copytree("out", Path(f"copy{count}").absolute())
        harm(out / "mlflow.db")
        harmed = [file.stat().st_ino for file in out.glob("mlflow.db")]
        play(out, ["topk"])
        assert ("It is rebuilt" in capsys.readouterr().err) == bool(harmed)
        assert [p.stat().st_ino for p in out.glob("mlflow-damaged-*/mlflow.db")] == harmed
        tracking = Tracking(out)
        matches = [e for e in tracking.client.search_experiments() if " matches " in e.name]
        assert sorted(len(list(tracking.runs(one))) for one in matches) == [1, 2]


def test_an_interrupted_database_is_never_put_in_place(tmp_path, monkeypatch):
    def interrupt(engine):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            database.open_database(tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".draft"]


def test_a_busy_database_stays_where_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0)
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            database.open_database(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mlflow.db"]


def test_a_server_that_is_down_holds_nothing_up_and_is_filled_in_later(monkeypatch, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}"
        )
        assert play("out", []).board()["rank"].tolist() == [1]
    message = capsys.readouterr().err
    assert "Cannot log to MLflow" in message
    assert "secret" not in message
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    play("out", [])
    assert Logged(Path("out").absolute()).ranks() == {"none": 1}


@pytest.mark.slow
def test_two_folders_make_one_board_without_their_pictures(tmp_path, digits, monkeypatch, capsys):
    (tmp_path / "server").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, own = free.getsockname()[1], (digits.pixels[::10], digits.labels[::10])
    silence_mlflow()
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    with background(command, "log", cwd="server"):
        wait_for(lambda: "Uvicorn running" in Path("log").read_text())
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        play("hers", ["topk"], data=own)
        play("his", ["dropout"], data=own)
        play("hers", ["topk"], data=own)
        logged = Logged(tmp_path)
        assert len(logged.matches()) == 3
        assert logged.artifacts() == {"report.html", "plots", "tables", "curves.png"}
        shared = logged.ranks()
        (report,) = (tmp_path / "server").rglob("report.html")
        assert "dropout" in report.read_text()
        assert "data:image/png" not in report.read_text()

        both = play("his", ["topk", "dropout"], data=own, settings={"share_pictures": True}).board()
        assert shared == logged.ranks() == dict(zip(both.defense, both["rank"], strict=True))
        assert len(logged.matches()) == 3
        assert "reconstructions.png" in logged.artifacts()
        assert "data:image/png" in report.read_text()
        assert main(["ui", "--no-browser", "--out", "his"]) == 0
        assert f"board: http://127.0.0.1:{port}/#/experiments/" in capsys.readouterr().out

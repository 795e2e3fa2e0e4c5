import shutil
import socket
from pathlib import Path

import pytest

from arena import tournament
from arena.cli.main import main
from arena.leaderboards.server import claim_port, serving
from arena.leaderboards.tracking import Tracking
from support import HOSTILE_NAMES, Logged, write_plugin


def play(out, defenses, **options):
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
    run = logged.matches()[0]
    assert {"mse", "ssim", "psnr", "accuracy", "train.loss"} <= set(run.data.metrics)
    assert run.data.params["attack.draws"] == "4"
    assert len(logged.client.get_metric_history(run.info.run_id, "train.loss")) == 2

    assert run.info.end_time - run.info.start_time == round(1000 * run.data.metrics["seconds"])
    (topk,) = (row for row in logged.runs("activations board") if row.info.run_name == "topk")
    assert topk.data.params["keep"] == "0.15"
    shutil.rmtree(out / "mlflow-artifacts")
    play(out, ["topk"])
    assert all(logged.client.list_artifacts(r.info.run_id) for r in [topk, *logged.matches()])
    assert "report.html" in logged.artifacts()

    # As a driver leaves things when it is killed while logging.
    logged.client.update_run(run.info.run_id, status="RUNNING")
    logged.client.create_run(run.info.experiment_id, tags=run.data.tags)
    write_plugin("hers.py", "raise ValueError", HOSTILE_NAMES[0])
    play(out, [HOSTILE_NAMES[0]], plugins=[plugin])
    assert sorted(r.info.status for r in logged.matches()) == ["FAILED", "FINISHED", "FINISHED"]
    assert logged.ranks()[HOSTILE_NAMES[0]] is None
    (row,) = (r for r in logged.runs("activations board") if "rank" not in r.data.metrics)
    assert (row.info.status, "mse" in row.data.metrics) == ("FINISHED", False)
    assert "ValueError" in row.data.tags["notes"]
    for finished in (r for r in logged.matches() if r.info.status == "FINISHED"):
        assert len(logged.client.get_metric_history(finished.info.run_id, "mse")) == 1

    assert main(["drop", "-d", HOSTILE_NAMES[0], "--out", str(out)]) == 0
    assert set(logged.ranks()) == {"none", "topk"}
    shutil.move(out, "moved")
    assert Logged(Path("moved").absolute()).artifacts() == {
        "reconstructions.png",
        "report.html",
        "plots",
        "tables",
    }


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
def test_two_folders_make_one_board_without_their_pictures(tmp_path, digits, monkeypatch):
    (tmp_path / "server").mkdir()
    port, own = claim_port(None), (digits.pixels[::10], digits.labels[::10])
    with serving(Tracking(tmp_path / "server"), port):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        play("hers", ["topk"], data=own)
        play("his", ["dropout"], data=own)
        play("hers", ["topk"], data=own)
        logged = Logged(tmp_path)
        assert len(logged.matches()) == 3
        assert logged.artifacts() == {"report.html", "plots", "tables"}
        shared = logged.ranks()
        (report,) = (tmp_path / "server").rglob("report.html")
        assert "dropout" in report.read_text()
        assert "data:image/png" not in report.read_text()

        both = play("his", ["topk", "dropout"], data=own, settings={"share_pictures": True}).board()
        assert shared == logged.ranks() == dict(zip(both.defense, both["rank"], strict=True))
        assert len(logged.matches()) == 3
        assert "reconstructions.png" in logged.artifacts()
        assert "data:image/png" in report.read_text()

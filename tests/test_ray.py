"""Real processes: a private Ray, a real MLflow database, and things going wrong."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from arena import results
from support import (
    ARENA,
    Logged,
    background,
    board_json,
    cli,
    kill_tree,
    program,
    wait_for,
    write_plugin,
)

# Writes a line per training step, and stalls at a chosen one while a file exists.
WATCHED = """
import time
from dataclasses import dataclass
from pathlib import Path
from arena import Defense
from arena import register

HERE = Path(__file__).parent

@register("watched")
@dataclass
class Watched(Defense):
    def loss(self, step):
        with (HERE / "steps").open("a") as log:
            print(step.progress, file=log)
        while step.progress > 0.6 and (HERE / "stall").exists():
            (HERE / "stalled").touch()
            time.sleep(0.05)
        return 0.1 * step.z.mean()
"""
# One defense breaks its worker's GPU, and one fits only on a whole GPU.
ON_A_GPU = """
import os
from dataclasses import dataclass
from pathlib import Path
import torch
import fake_device
from arena import Defense
from arena import register

GPU = fake_device.FakeDevice()
fake_device.pretend_cuda(GPU, torch.device("cpu"))

@register("breaks")
@dataclass
class Breaks(Defense):
    def release(self, z, x):
        Path(__file__).with_name(f"broken {os.getpid()}").touch()
        GPU.broken = True
        GPU.synchronize()

@register("large")
@dataclass
class Large(Defense):
    def loss(self, step):
        from ray import tune
        if tune.get_context().get_trial_resources().required_resources["GPU"] < 1:
            raise torch.OutOfMemoryError(fake_device.NO_MEMORY)
        return 0.0
"""
IN_USE = ["--set", "activations.epochs=[]"]
RUN_WATCHED = [
    *("run", "smoke", "--plugin", "watched.py", "-d", "watched", "-a", "linear", "-a", "l0"),
    *("--set", "training.epochs=4", "--set", "resources.checkpoint_seconds=0", *IN_USE),
]


@pytest.mark.slow
def test_ray_and_mlflow_give_the_board_of_a_serial_run():
    Path("helper.py").write_text("SCALE = 0.3\n")
    write_plugin("attacks.py", "import helper; return z + helper.SCALE * torch.randn_like(z)")
    run = [
        "run",
        "smoke",
        "--plugin",
        "attacks.py",
        "-d",
        "hers",
        "-d",
        "ressfl",
        "-a",
        "linear",
        "-a",
        "kedmi",
    ]
    done = cli(*run)
    assert done.stdout.endswith("43 stages: 43 run, 0 cached, 0 failed\n")
    assert "mean nothing" in done.stdout
    assert re.search(r"\[\d+/43, about .* left\]", done.stderr)
    logged = Logged(Path("arena-out").absolute())
    assert [run.info.status for run in logged.matches()] == ["FINISHED"] * 12
    assert logged.ranks() == {row["defense"]: row["rank"] for row in board_json()}
    cli(*run, "--serial", "--out", "serial")
    for track in ("activations", "training", "classes"):
        assert board_json("--track", track) == board_json("--track", track, "--out", "serial")
    again = cli(*run)
    assert again.stdout.endswith("43 stages: 0 run, 43 cached, 0 failed\n")
    assert "Starting Ray" not in again.stderr
    assert len(logged.matches()) == 12


@pytest.mark.slow
def test_a_plan_that_grows_ends_the_same_under_ray():
    write_plugin("hers.py", "return z + self.strength * torch.randn_like(z)")
    run = ["run", "smoke", "--plugin", "hers.py", "-a", "l0", "--set", "activations.doublings=2"]
    run += ["-d", "hers(strength=tune(0.1, 100))", "-d", "topk(keep=tune)+dropout(p=tune)"]
    assert re.search(r"at least .* left", cli(*run).stderr)
    cli(*run, "--serial", "--out", "serial")
    board = board_json()
    assert board == board_json("--out", "serial")
    assert all(row["budget"] > 3 for row in board)
    runs = Logged(Path("arena-out").absolute()).matches()
    # Each is attacked once in use, and twice in training.
    assert sum("search.validation_accuracy" in run.data.metrics for run in runs) == 2 * 3
    assert ": 0 run, " in cli(*run).stdout


def test_help_and_boards_need_no_torch():
    code = "import sys, arena.cli.main, arena.cli.board; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_default_run_uses_only_loopback():
    strace = [program("strace"), "-f", "--seccomp-bpf", "-qq", "-o", "trace"]
    strace += ["-e", "trace=connect,bind,sendto,sendmsg,sendmmsg", "-s", "0"]
    # The run has to silence Ray and MLflow by itself.
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "MLFLOW_", "PYTEST_"))}
    cli("run", "smoke", "-d", "topk", "-a", "linear", prefix=strace, env=bare)
    trace = Path("trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert re.search(r"bind\(.*127\.0\.0\.1", trace)
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_crashes_are_retried_and_hangs_and_errors_fail_alone():
    flag = Path("crashed").absolute()
    bodies = {
        "once": f"f = Path({str(flag)!r}); return z if f.exists() else (f.touch(), os._exit(1))",
        "always": "os._exit(1)",
        "hangs": "return 10**10**10",  # Holds the interpreter lock.
        "raises": "raise SystemExit",
    }
    arguments = ["--set", "resources.score.time_limit=30", "--set", "resources.retries=1"]
    for name, body in bodies.items():
        arguments += ["--plugin", write_plugin(f"{name}.py", body, name), "-d", name]
    done = cli("run", "smoke", "-a", "linear", *IN_USE, *arguments, status=1)
    assert done.stdout.endswith("19 stages: 10 run, 0 cached, 9 failed\n")
    reasons = {row["defense"]: row["reason"] for row in board_json()}
    assert reasons["none"] is reasons["once"] is None
    assert "crashed" in reasons["always"]
    assert "time limit of 30 s" in reasons["hangs"]
    assert "raises.py:11" in reasons["raises"]


@pytest.mark.slow
def test_a_broken_gpu_retires_its_worker_and_a_full_one_is_given_whole():
    shutil.copy(Path(__file__).with_name("fake_device.py"), ".")
    Path("gpu.py").write_text(ON_A_GPU)
    run = ["run", "smoke", "--plugin", "gpu.py", "-d", "breaks", "-d", "large", "-a", "linear"]
    done = cli(*run, *IN_USE, "--set", "resources.retries=1", status=1)
    assert done.stdout.endswith("14 stages: 11 run, 0 cached, 3 failed\n")
    assert "Trying train large again. Out of memory" in done.stderr
    assert "Traceback" not in done.stderr
    reasons = {row["defense"]: row["reason"] for row in board_json()}
    assert reasons["none"] is reasons["large"] is None
    assert "device-side assert triggered (tries: 2)" in reasons["breaks"]
    assert len(list(Path().glob("broken *"))) == 2


@pytest.mark.slow
def test_a_run_plays_on_when_nobody_reads_it():
    write_plugin("hers.py", "print('chatter'); return z")
    run = [*ARENA, "run", "smoke", "--plugin", "hers.py", "-d", "hers", "-a", "linear", "--serial"]
    with subprocess.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as driver:
        driver.stdout.readline()
        driver.stdout.close()
        assert driver.wait(600) == 0
    assert list(results().board().status) == ["ranked"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_stop_leaves_no_process_and_says_how_to_resume(stop):
    Path("watched.py").write_text(WATCHED)
    Path("stall").touch()
    with background([*ARENA, *RUN_WATCHED], "log") as driver:
        wait_for(Path("stalled").exists)
        family = driver.children(recursive=True)
        driver.send_signal(stop)
        assert driver.wait(120) == 130
    assert len(family) > 3
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert "Run the same command again" in Path("log").read_text()
    assert "Traceback" not in Path("log").read_text()


@pytest.mark.slow
def test_a_driver_killed_in_training_and_in_logging_loses_nothing():
    Path("watched.py").write_text(WATCHED)
    cli(*RUN_WATCHED, "--serial", "--out", "calm")
    steps = Path("steps").read_text().split()
    Path("steps").unlink()

    def finished():
        return {p: p.stat().st_mtime_ns for p in Path("arena-out/store/stages").glob("*.json")}

    Path("stall").touch()
    with background([*ARENA, *RUN_WATCHED], "log") as driver:
        wait_for(lambda: Path("stalled").exists() and finished())
        kill_tree(driver)
    Path("stall").unlink()
    early = finished()

    with background([*ARENA, *RUN_WATCHED], "log") as driver:
        # A match's picture is written after its run is opened and before it is closed.
        pictures = set(Path("arena-out").rglob("reconstructions.png"))
        wait_for(lambda: set(Path("arena-out").rglob("reconstructions.png")) - pictures)
        kill_tree(driver)
    later = finished()

    cli(*RUN_WATCHED)
    assert early.items() <= later.items() <= finished().items()
    assert len(steps) < len(Path("steps").read_text().split()) <= len(steps) + len(steps) // 4
    assert board_json() == board_json("--out", "calm")
    logged = Logged(Path("arena-out").absolute())
    assert [run.info.status for run in logged.matches()] == ["FINISHED"] * 4
    assert [run.info.status for run in logged.runs("activations board")] == ["FINISHED"] * 2


@pytest.mark.slow
def test_two_runs_share_one_folder():
    play = ["run", "smoke", "-a", "linear", "-d", "nopeek", *IN_USE]
    with ExitStack() as stack:
        runs = [
            stack.enter_context(background([*ARENA, *play, "--serial", "-d", name], name))
            for name in ("topk", "dropout")
        ]
        assert [run.wait(300) for run in runs] == [0, 0]
    assert sorted(results().board().dropna(subset="rank").defense) == [
        "dropout",
        "none",
        "nopeek",
        "topk",
    ]
    assert len(Logged(Path("arena-out").absolute()).matches()) == 4
    done = cli(*play, "-d", "topk", "-d", "dropout", "--dry-run")
    assert done.stdout.endswith(" 0 to run, 17 cached\n")


@pytest.mark.slow
def test_an_unmet_request_is_refused_and_leaves_no_board():
    message = cli("run", "smoke", "--set", "resources.attack.gpu=64", status=2).stderr
    assert "resources.attack asks for 1 CPU and 64 GPU, which no node has" in message
    assert not Path("arena-out/last.json").exists()

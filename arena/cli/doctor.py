"""`arena doctor`."""

import tempfile
import time
from importlib.metadata import version

from arena.cli.options import Serial

LIBRARIES = ("ray", "mlflow", "numpy", "pyarrow", "pydantic", "safetensors", "torchvision")


def main(*, serial: Serial = False) -> int:
    """Try every kind of stage on this machine's devices."""
    from arena.doctor.report import examine_machine
    from arena.engine.planning.resolution import Choices
    from arena.engine.runners import allotment
    from arena.engine.runners.ray_session import environment
    from arena.engine.tournament import Tournament
    from arena.leaderboards.mlflow.tracking import Tracking

    print(", ".join(f"{name} {version(name)}" for name in LIBRARIES))
    print(f"This job has {allotment.cores()} cores and {allotment.memory() / 2**30:.1f} GiB")
    sound = examine_machine()
    start, choices = time.monotonic(), Choices(defenses=[], attacks=["linear", "gmi"])
    print(flush=True)
    # Nothing of this belongs on the user's MLflow server.
    with tempfile.TemporaryDirectory() as out, environment({"MLFLOW_TRACKING_URI": ""}):
        tournament = Tournament("smoke", {}, choices, out)
        summary = tournament.play(serial=serial)
        stage_results = map(tournament.output.results.stage_result, tournament.plan.stages)
        used = sorted(
            {stage_result.machine["device"] for stage_result in stage_results if stage_result}
        )
        tracking = Tracking(tournament.output.folder)
        logged = sum(len(list(tracking.runs(one))) for one in tracking.client.search_experiments())
    runner = "in this process" if serial else "under Ray"
    print(
        f"A token tournament {runner} took {time.monotonic() - start:.0f} s on "
        f"{', '.join(used) or 'no device'}. {summary}. MLflow has {logged} runs"
    )
    sound = sound and logged > 0 and not summary.failed
    print("All is well" if sound else "Something FAILED; see above")
    return 0 if sound else 1

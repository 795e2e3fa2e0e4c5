"""How much sooner the default inverter recipe reaches the final MSE of the paper's.

python benchmarks/inverters.py PRESET DEFENSE [--images N] [--set KEY=VALUE]... [--out DIR]

The default recipe plans its rate for its budget, so each budget is a run of its own. Times are
CPU seconds on one thread. The victim is trained first, unless the output folder has it.
"""

import argparse
import math
import time
from dataclasses import replace
from statistics import geometric_mean

import torch
from torch import Tensor

from arena import ActivationView, Context
from arena.attacks.inverters import L0, L1, L2, L3, TrainedInverter
from arena.config.loading import parse_override
from arena.errors import StageError
from arena.planning.resolution import Choices
from arena.play import Tournament
from arena.seeding import stream
from arena.stages.execution import Request, execute
from arena.stages.stage import Workbench
from arena.toolkit import mse

SHARES = (0.025, 0.05, 0.1, 0.14, 0.2, 0.33, 0.5)
"""The budgets tried, as shares of the images that the paper's 50 epochs see."""


def victim(tournament: Tournament, images: int) -> tuple[ActivationView, Tensor]:
    splits, results = tournament.plan.setting.splits, tournament.output.results
    pairing = tournament.plan.pairings[-1]
    needed = {pairing.release, pairing.release.train, pairing.release.train.previous}
    for key, stage in tournament.plan.stages.items():
        missing = stage in needed and not results.is_intact(key)
        if missing and (error := execute(stage, splits, results, Request())):
            raise StageError(error)
    bench = Workbench(splits, results)
    auxiliary = splits["auxiliary"][:images]
    send = pairing.release.deploy(bench, auxiliary, fresh=True).send
    view = ActivationView(
        activations=bench.tensors(pairing.release)["activations"],
        auxiliary=auxiliary.floats(),
        encode=send,
        client=send.client,
    )
    return view, pairing.release.victims(bench).floats()


def race(attack: TrainedInverter, view: ActivationView, originals: Tensor) -> float:
    def play(runner: TrainedInverter) -> tuple[float, float]:
        start = time.process_time()
        with stream("benchmark"):
            error = mse(runner.run(view, Context()), originals).mean().item()
        return error, time.process_time() - start

    play(replace(attack, steps=2))  # Warms torch up.
    goal, allowed = play(replace(attack, recipe="paper"))
    steps = 50 * math.ceil(0.9 * len(view.auxiliary) / 16)
    for share in SHARES:
        error, seconds = play(replace(attack, steps=round(share * steps)))
        if error <= goal:
            break
    equal, spent = play(replace(attack, steps=round(share * steps * allowed / seconds)))
    sooner = f"{allowed / seconds:.1f}x" if error <= goal else "missed"
    print(
        f"{attack.level}: paper {goal:.5f} in {allowed:.1f} s; default {error:.5f} in "
        f"{seconds:.1f} s ({sooner}), {equal:.5f} in {spent:.1f} s",
        flush=True,
    )
    return allowed / seconds if error <= goal else math.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("defense")
    parser.add_argument("--images", type=int, default=640)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", default="arena-out")
    given = parser.parse_args()
    torch.set_num_threads(1)
    choices = Choices(defenses=[given.defense], attacks=["linear"])
    tournament = Tournament(given.preset, dict(map(parse_override, given.set)), choices, given.out)
    view, originals = victim(tournament, given.images)
    ratios = [race(level(), view, originals) for level in (L0, L1, L2, L3)]
    print(f"Geometric mean: {geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()

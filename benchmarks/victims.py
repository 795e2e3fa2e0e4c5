"""A trained victim for the benchmarks of attackers, and timing one attack on it."""

import argparse
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from arena import ActivationView, Attack, Context, Images
from arena.engine.planning.resolution import Choices
from arena.engine.protocol.values import parse_override
from arena.engine.stages.execution import Request, execute
from arena.engine.stages.stage import StageInputs, lineage
from arena.engine.tournament import Tournament
from arena.errors import StageError
from arena.seeding import stream
from arena.toolkit import mse


@dataclass(frozen=True)
class Victim:
    view: ActivationView
    originals: Tensor
    private: Images

    def attacked_by(self, attack: Attack) -> tuple[float, float]:
        """The MSE, and the CPU seconds that the whole attack took on one thread."""
        start = time.process_time()
        with stream("benchmark"):
            error = mse(attack.run(self.view, Context()), self.originals).mean().item()
        return error, time.process_time() - start


def add_arguments(parser: argparse.ArgumentParser, images: int | None) -> None:
    parser.add_argument("preset")
    parser.add_argument("defense", nargs="?", default="none")
    parser.add_argument("--images", type=int, default=images, help="that the attacker has")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", default="arena-out")


def victim_of(given: argparse.Namespace) -> Victim:
    """It is trained first, unless the output folder has it."""
    torch.set_num_threads(1)
    choices = Choices(defenses=[given.defense], attacks=["linear"], track="activations")
    plan = Tournament(given.preset, dict(map(parse_override, given.set)), choices, given.out).plan
    release, splits = list(plan.groups.values())[-1].release, plan.resolved.splits
    needed = set(lineage(release))
    for stage in plan.open:
        if stage in needed and (error := execute(stage, splits, plan.cache, Request())):
            raise StageError(error)
    inputs, auxiliary = StageInputs(splits, plan.cache), splits["auxiliary"][: given.images]
    send = release.deploy(inputs, auxiliary, fresh=True).send
    view = ActivationView(
        activations=inputs.tensors(release)["activations"],
        auxiliary=auxiliary.floats(),
        encode=send,
        client=send.client,
    )
    return Victim(view, release.victims(inputs).floats(), splits["private"])

"""The stage in which the victim puts its model to use, and so shows its accuracy and its cut."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from arena.api.defense import Defense, overrides, parts, shapes_training
from arena.api.images import Images
from arena.engine.stages.stage import Stage, Workbench, lineage
from arena.engine.stages.training import Train, TrainingLog
from arena.seeding import stream
from arena.training.costs import bytes_sent, client_macs
from arena.training.deployment import Deployed, accuracy
from arena.training.interception import Intercepted, intercept


@dataclass(frozen=True, kw_only=True)
class Price(TrainingLog):
    accuracy: float
    costs: dict[str, float]


class Released(Intercepted):
    originals: Tensor
    """The attacked images, as bytes."""
    labels: Tensor


def released_parts(defense: Defense, while_training: bool = False) -> list[Defense]:
    """While the model trains, the server sees no perturbation that is added only later."""
    return [
        part
        for part in parts(defense)
        if shapes_training(part) or (not while_training and overrides(part, "release"))
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Release(Stage[Price, Released]):
    """One copy of the defense gives both the accuracy and the activations that are attacked."""

    name = "Release"
    kind = "score"
    values_type = Price
    train: Train
    parts: Sequence[Defense]
    epoch: int | None
    victim_count: int

    def settings(self) -> Any:
        return [self.epoch, self.victim_count]

    def deploy(self, bench: Workbench, data: Images, fresh: bool) -> Deployed:
        trained = self.train.trained(bench, self.parts, self.epoch)
        return trained.deploy(data, fresh, as_in_training=self.epoch is not None)

    def victims(self, bench: Workbench) -> Images:
        return bench.splits["private"][: self.victim_count].to(bench.ctx.device)

    def victim(self, bench: Workbench) -> Deployed:
        """For other stages: the copy that `run` measured, as far as its seed decides it."""
        with stream(self.seed, self.name):
            victim = self.deploy(bench, bench.images("private"), fresh=False)
            accuracy(victim, bench.images("test"))  # This also draws what is made on first use.
        return victim

    def run(self, bench: Workbench) -> tuple[Price, Released]:
        start = time.monotonic()
        victim = self.deploy(bench, bench.images("private"), fresh=False)
        fitting = (time.monotonic() - start) * any(overrides(part, "fit") for part in self.parts)
        task_accuracy, victims = accuracy(victim, bench.images("test")), self.victims(bench)
        sent, few = intercept(victim.send, victims.floats()), victims[:2].floats()
        phases = filter(None, (bench.cache.receipt(one.key) for one in lineage(self.train)))
        costs = {
            "bytes_sent": bytes_sent(victim.send, few),
            "client_macs": client_macs(victim.send, few),
            "training_seconds": fitting + sum(phase.seconds for phase in phases),
        }
        price = Price(accuracy=task_accuracy, costs=costs, **vars(bench.values(self.train)))
        return price, Released(**sent, originals=victims.pixels, labels=victims.labels)

"""The stage in which the victim puts its model to use, and so shows its accuracy and its cut."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from arena.api.defense import Defense, overrides, parts, shapes_training
from arena.api.images import Images
from arena.engine.stages.stage import Stage, StageInputs, T, V, lineage
from arena.engine.stages.training import Train, TrainingLog
from arena.seeding import stream
from arena.training.costs import bytes_sent, client_macs
from arena.training.deployment import Deployed, accuracy
from arena.training.interception import Intercepted, intercept

ATTACKED, ANSWERS, MOST_DRAWS = 128, 4000, 8


class TuningImages(NamedTuple):
    """The images on which a defense's setting is tried. None of them is private."""

    priced: Images
    draws: int
    """Under noise most errors are the noise's, so more draws serve as more images would."""
    attacked: Images
    auxiliary: Images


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
class Sending(Stage[V, T]):
    """The victim uses a model behind a defense. Attacks and tuning need no more of it than this."""

    kind = "score"
    parts: Sequence[Defense]
    victim_count: int

    def deploy(self, inputs: StageInputs, data: Images, fresh: bool) -> Deployed:
        """A `fresh` copy is the attacker's, and has none of the victim's secrets."""
        raise NotImplementedError

    def utility(self, victim: Deployed, data: Images) -> float:
        """The share of these images that the defended model still gets right."""
        raise NotImplementedError

    def tuning_images(self, inputs: StageInputs) -> TuningImages:
        raise NotImplementedError

    def warm_up(self, victim: Deployed, inputs: StageInputs) -> None:
        """Have the defense draw what it makes on first use, as it does in `run`."""
        raise NotImplementedError

    def victims(self, inputs: StageInputs) -> Images:
        return inputs.splits["private"][: self.victim_count].to(inputs.ctx.device)

    def victim(self, inputs: StageInputs) -> Deployed:
        """The copy that `run` measured, as far as its seed decides it."""
        with stream(self.seed, self.name):
            victim = self.deploy(inputs, inputs.images("private"), fresh=False)
            self.warm_up(victim, inputs)
        return victim


@dataclass(frozen=True, eq=False, kw_only=True)
class Release(Sending[Price, Released]):
    """One copy of the defense gives both the accuracy and the activations that are attacked."""

    name = "Release"
    values_type = Price
    train: Train
    epoch: int | None

    def settings(self) -> Any:
        return [self.epoch, self.victim_count]

    def deploy(self, inputs: StageInputs, data: Images, fresh: bool) -> Deployed:
        trained = self.train.trained(inputs, self.parts, self.epoch)
        return trained.deploy(data, fresh, as_in_training=self.epoch is not None)

    def utility(self, victim: Deployed, data: Images) -> float:
        return accuracy(victim, data)

    def tuning_images(self, inputs: StageInputs) -> TuningImages:
        validation = inputs.images("validation")
        draws = min(MOST_DRAWS, math.ceil(ANSWERS / len(validation)))
        return TuningImages(validation, draws, validation[:ATTACKED], inputs.images("auxiliary"))

    def warm_up(self, victim: Deployed, inputs: StageInputs) -> None:
        accuracy(victim, inputs.images("test"))

    def run(self, inputs: StageInputs) -> tuple[Price, Released]:
        start = time.monotonic()
        victim = self.deploy(inputs, inputs.images("private"), fresh=False)
        fitting = (time.monotonic() - start) * any(overrides(part, "fit") for part in self.parts)
        task_accuracy, victims = accuracy(victim, inputs.images("test")), self.victims(inputs)
        sent, few = intercept(victim.send, victims.floats()), victims[:2].floats()
        phases = filter(None, (inputs.cache.stage_result(one.key) for one in lineage(self.train)))
        costs = {
            "bytes_sent": bytes_sent(victim.send, few),
            "client_macs": client_macs(victim.send, few),
            "training_seconds": fitting + sum(phase.seconds for phase in phases),
        }
        price = Price(accuracy=task_accuracy, costs=costs, **vars(inputs.values(self.train)))
        return price, Released(**sent, originals=victims.pixels, labels=victims.labels)

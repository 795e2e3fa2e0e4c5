"""The stage in which the victim puts its model to use, and so shows its accuracy and its cut."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from arena.api.defense import Defense, overrides, parts, shapes_training
from arena.api.images import Images
from arena.engine.stages.stage import Stage, StageInputs, T, V
from arena.engine.stages.training import Train, TrainingLog
from arena.seeding import stream
from arena.training.costs import bytes_sent, client_macs, server_macs
from arena.training.deployment import Deployed, accuracies, accuracy
from arena.training.interception import Intercepted, intercept

ATTACKED, GUIDE_IMAGES, ANSWERS, MOST_DRAWS = 64, 256, 2000, 8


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
    balanced_accuracy: float
    costs: dict[str, float]


class Released(Intercepted):
    originals: Tensor
    """The attacked images, as bytes."""
    labels: Tensor


def released_parts(defense: Defense) -> list[Defense]:
    return [part for part in parts(defense) if shapes_training(part) or overrides(part, "release")]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sending(Stage[V, T]):
    """The victim uses a model behind a defense. Attacks and tuning need no more of it than this."""

    kind = "score"
    parts: Sequence[Defense]
    victim_count: int
    role: str = "private"
    """The attacked images are the first of this role."""

    @property
    def occasion(self) -> str:
        """The labels of the attacks on it end in this."""
        return ""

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

    def victims(self, inputs: StageInputs) -> Images:
        return inputs.splits[self.role][: self.victim_count].to(inputs.ctx.device)

    def circumstances(self, inputs: StageInputs) -> dict[str, int]:
        """Return what a match should record about when its messages were sent."""
        return {}

    def victim(self, inputs: StageInputs) -> Deployed:
        """The copy that `run` measured, as far as its seed decides it."""
        with stream(self.seed, self.name):
            victim = self.deploy(inputs, inputs.images("private"), fresh=False)
            self.warm_up(victim, inputs)
        return victim


@dataclass(frozen=True, eq=False, kw_only=True)
class SendingTrained(Sending[V, T]):
    train: Train


@dataclass(frozen=True, eq=False, kw_only=True)
class Release(SendingTrained[Price, Released]):
    """One copy of the defense gives both the accuracy and the activations that are attacked."""

    name = "Release"
    values_type = Price

    def settings(self) -> Any:
        return [self.role, self.victim_count]

    def deploy(self, inputs: StageInputs, data: Images, fresh: bool) -> Deployed:
        return self.train.trained(inputs, self.parts).deploy(data, fresh)

    def utility(self, victim: Deployed, data: Images) -> float:
        return accuracies(victim, data).balanced

    def tuning_images(self, inputs: StageInputs) -> TuningImages:
        validation = inputs.images("validation")
        draws = min(MOST_DRAWS, math.ceil(ANSWERS / len(validation)))
        auxiliary = inputs.splits["auxiliary"][:GUIDE_IMAGES].to(inputs.ctx.device)
        return TuningImages(validation, draws, validation[:ATTACKED], auxiliary)

    def warm_up(self, victim: Deployed, inputs: StageInputs) -> None:
        accuracy(victim, inputs.images("test"))

    def run(self, inputs: StageInputs) -> tuple[Price, Released]:
        start = time.monotonic()
        victim = self.deploy(inputs, inputs.images("private"), fresh=False)
        fitting = (time.monotonic() - start) * any(overrides(part, "fit") for part in self.parts)
        (plain, balanced), victims = accuracies(victim, inputs.images("test")), self.victims(inputs)
        sent, few = intercept(victim.send, victims.floats()), victims[:2].floats()
        costs: dict[str, float] = {
            "bytes_sent": bytes_sent(victim.send, few),
            "client_macs": client_macs(victim.send, few),
            "server_macs": server_macs(victim.model, sent["activations"][:2]),
        }
        if (seconds := self.train.seconds(inputs)) is not None:
            costs["training_seconds"] = fitting + seconds
        log = vars(inputs.values(self.train))
        price = Price(accuracy=plain, balanced_accuracy=balanced, costs=costs, **log)
        return price, Released(**sent, originals=victims.pixels, labels=victims.labels)

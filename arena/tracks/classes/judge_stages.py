"""Stages of the class track that score: the judge, the controls, and an attack's images."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from arena.api.images import to_bytes
from arena.api.views import Target
from arena.engine.stages.stage import MatchScores, Stage, StageInputs
from arena.engine.stages.training import Train
from arena.scoring import recognition
from arena.scoring.classes import Judge, reference_of, retrieve
from arena.tracks.classes.attack_stages import Invert, Viewing
from arena.tracks.classes.track_info import LEAST_RECOGNITION
from arena.training.deployment import accuracy

SHOWN_CLASSES, SHOWN_REAL, SHOWN_PER_CLASS = 40, 2, 4
GROUPS, FEWEST_GROUPS = 16, 5


@dataclass(frozen=True)
class Calibration:
    evaluator_accuracy: float
    held_out_accuracy: float
    held_out_recognition: float


class Knowledge(TypedDict):
    """What the judge knows of the private classes."""

    reference: dict[str, Tensor]
    line_up: dict[str, Tensor]
    by_evaluator: bool
    ceilings: Tensor
    """This holds the recognition of each class's real held-out images."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibrate(Stage[Calibration, Knowledge]):
    """It shows the judge the private classes, and measures her on real images."""

    name = "Calibrate"
    kind = "score"
    values_type = Calibration
    evaluator: Train
    attacked_classes: int

    def settings(self) -> Any:
        return self.attacked_classes

    def _model(self, inputs: StageInputs) -> Target:
        return self.evaluator.trained(inputs, ()).deploy(inputs.images("test"), fresh=True)

    def run(self, inputs: StageInputs) -> tuple[Calibration, Knowledge]:
        evaluator, classes = self._model(inputs), inputs.splits.classes()
        roles = ("private", "public", "test", "evaluator_training")
        private, public, test, own = map(inputs.images, roles)
        by_evaluator = recognition.evaluator_sees_more(evaluator, own, private, public)
        describe = recognition.description(evaluator, by_evaluator)
        line_up = recognition.line_up(describe, [own, private], public, classes)
        real = line_up.recognition(describe, test.floats(), test.labels)
        ceilings = recognition.by_class(real, test.labels, classes)
        return Calibration(
            evaluator_accuracy=accuracy(evaluator, inputs.images("evaluator_test")),
            held_out_accuracy=accuracy(evaluator, test),
            held_out_recognition=ceilings[: self.attacked_classes].mean().item(),
        ), Knowledge(
            reference=reference_of(evaluator, private, inputs.images("evaluator"), test),
            line_up=vars(line_up),
            by_evaluator=by_evaluator,
            ceilings=ceilings,
        )

    def judge(self, inputs: StageInputs) -> Judge:
        return Judge(self._model(inputs), _here(inputs.tensors(self)["reference"], inputs))

    def per_image(self, inputs: StageInputs, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        known, judge = inputs.tensors(self), self.judge(inputs)
        describe = recognition.description(judge.evaluator, known["by_evaluator"])
        line_up = recognition.LineUp(**_here(known["line_up"], inputs))
        found = line_up.recognition(describe, images, labels)
        return {
            "recognition": recognition.capped(found, labels, known["ceilings"].to(found.device)),
            "attack_accuracy": judge.accepts(images, labels).float(),
        }


def _here(tensors: dict[str, Tensor], inputs: StageInputs) -> dict[str, Tensor]:
    return {name: tensor.to(inputs.ctx.device) for name, tensor in tensors.items()}


def samples_of(values: Tensor, classes: int) -> list[float]:
    """A class's images are often alike, so they share a group unless the classes are very few."""
    units = values.view(classes, -1).mean(1) if classes >= FEWEST_GROUPS else values
    return [units[first::GROUPS].mean().item() for first in range(min(GROUPS, len(units)))]


@dataclass(frozen=True)
class ControlScores(Calibration):
    prior_only_accuracy: float
    prior_only_recognition: float
    public_retrieval_accuracy: float
    public_retrieval_recognition: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Controls(Viewing[ControlScores, dict[str, Tensor]]):
    """What the prior alone achieves, and what choosing public images does."""

    name = "Controls"
    kind = "score"
    values_type = ControlScores
    calibration: Calibrate

    def grid(self, images: Tensor, each: int) -> Tensor:
        """The first few images of the first classes, as classes × images × C × H × W."""
        by_class = images.unflatten(0, (self.attacked_classes, self.images_per_class))
        return to_bytes(by_class[:SHOWN_CLASSES, :each])

    @torch.no_grad()
    def run(self, inputs: StageInputs) -> tuple[ControlScores, dict[str, Tensor]]:
        view, _ = self.view(inputs)
        latents = torch.randn(len(view.labels), view.prior.latent_size, device=inputs.ctx.device)
        controls = {
            "prior_only": torch.cat([view.prior.generate(z) for z in latents.split(256)]),
            "public_retrieval": retrieve(view.targets[0], view.public, view.labels),
        }
        scores = asdict(inputs.values(self.calibration))
        for name, images in controls.items():
            judged = self.calibration.per_image(inputs, images, view.labels)
            scores[f"{name}_accuracy"] = judged["attack_accuracy"].double().mean().item()
            scores[f"{name}_recognition"] = judged["recognition"].mean().item()
        pictures = {f"{name}_control": self.grid(images, 1) for name, images in controls.items()}
        return ControlScores(**scores), pictures


class Assessed(TypedDict):
    pictures: dict[str, Tensor]
    per_image: dict[str, Tensor]
    reconstructions: Tensor
    labels: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Assess(Stage[MatchScores, Assessed]):
    name = "Assess"
    kind = "score"
    values_type = MatchScores
    attempt: Invert
    controls: Controls

    def _pictures(self, inputs: StageInputs, images: Tensor) -> dict[str, Tensor]:
        grid, private = self.controls.grid(images, SHOWN_PER_CLASS), inputs.splits["private"]
        owns = [(private.labels == label).nonzero()[:, 0] for label in range(len(grid))]
        real = [private.pixels[own[torch.arange(SHOWN_REAL) % len(own)]] for own in owns]
        shown = {"originals": torch.stack(real), "reconstructions": grid}
        return shown | inputs.tensors(self.controls)

    def run(self, inputs: StageInputs) -> tuple[MatchScores, Assessed]:
        found, calibration = inputs.values(self.attempt), self.controls.calibration
        images = inputs.tensors(self.attempt).to(inputs.ctx.device)
        labels = self.attempt.labels(inputs)
        per_image = calibration.per_image(inputs, images, labels)
        scores = {
            "recognition": per_image["recognition"].mean().item(),
            **calibration.judge(inputs).score(images, labels),
            "target_accuracy": found.target_accuracy,
            **asdict(inputs.values(self.controls)),
        }
        is_weak = scores["held_out_recognition"] < LEAST_RECOGNITION
        return MatchScores(
            scores=scores,
            samples=samples_of(per_image["recognition"], self.attempt.attacked_classes),
            flags=[*found.flags, *["weak_evaluator"] * is_weak],
            objection=found.objection,
        ), Assessed(
            pictures=self._pictures(inputs, images),
            per_image=per_image,
            reconstructions=images,
            labels=labels,
        )

"""Stages of the class track that score: the evaluator, the controls, and an attack's images."""

from dataclasses import asdict, dataclass
from typing import TypedDict

import torch
from torch import Tensor

from arena.api.images import to_bytes
from arena.api.views import Target
from arena.engine.stages.stage import MatchScores, Stage, StageInputs
from arena.engine.stages.training import Train
from arena.scoring.classes import Judge, reference_of, retrieve
from arena.tracks.classes.attack_stages import Invert, Viewing
from arena.tracks.classes.track_info import doubts
from arena.training.deployment import accuracy

SHOWN_CLASSES, SHOWN_PER_CLASS = 10, 8


@dataclass(frozen=True)
class Calibration:
    evaluator_accuracy: float
    held_out_accuracy: float
    held_out_strict_accuracy: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibrate(Stage[Calibration, dict[str, Tensor]]):
    """Measures the evaluator itself, and how it sees the private images."""

    name = "Calibrate"
    kind = "score"
    values_type = Calibration
    evaluator: Train

    def _model(self, inputs: StageInputs) -> Target:
        return self.evaluator.trained(inputs, ()).deploy(inputs.images("test"), fresh=True)

    def run(self, inputs: StageInputs) -> tuple[Calibration, dict[str, Tensor]]:
        evaluator = self._model(inputs)
        private, own, test = map(inputs.images, ("private", "evaluator", "test"))
        reference = reference_of(evaluator, private, own, test)
        real = Judge(evaluator, reference).score(test.floats(), test.labels)
        overall = accuracy(evaluator, inputs.images("evaluator_test"))
        return Calibration(overall, real["attack_accuracy"], real["strict_accuracy"]), reference

    def judge(self, inputs: StageInputs) -> Judge:
        reference, device = inputs.tensors(self), inputs.ctx.device
        return Judge(self._model(inputs), {k: v.to(device) for k, v in reference.items()})


@dataclass(frozen=True)
class ControlScores(Calibration):
    prior_only_accuracy: float
    prior_only_strict_accuracy: float
    public_retrieval_accuracy: float
    public_retrieval_strict_accuracy: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Controls(Viewing[ControlScores, dict[str, Tensor]]):
    """What the prior alone achieves, and what choosing public images does."""

    name = "Controls"
    kind = "score"
    values_type = ControlScores
    calibration: Calibrate

    def grid(self, images: Tensor) -> Tensor:
        """The first few images of the first few classes, as classes × images × C × H × W."""
        by_class = images.unflatten(0, (self.attacked_classes, self.images_per_class))
        return to_bytes(by_class[:SHOWN_CLASSES, :SHOWN_PER_CLASS])

    @torch.no_grad()
    def run(self, inputs: StageInputs) -> tuple[ControlScores, dict[str, Tensor]]:
        (view, _), judge = self.view(inputs), self.calibration.judge(inputs)
        latents = torch.randn(len(view.labels), view.prior.latent_size, device=inputs.ctx.device)
        samples = {
            "prior_only": torch.cat([view.prior.generate(z) for z in latents.split(256)]),
            "public_retrieval": retrieve(view.targets[0], view.public, view.labels),
        }
        scores = asdict(inputs.values(self.calibration))
        for name, images in samples.items():
            judged = judge.score(images, view.labels)
            scores[f"{name}_accuracy"] = judged["attack_accuracy"]
            scores[f"{name}_strict_accuracy"] = judged["strict_accuracy"]
        return ControlScores(**scores), {n: self.grid(images) for n, images in samples.items()}


class MatchPictures(TypedDict):
    pictures: dict[str, Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Assess(Stage[MatchScores, MatchPictures]):
    name = "Assess"
    kind = "score"
    values_type = MatchScores
    attempt: Invert
    controls: Controls

    def run(self, inputs: StageInputs) -> tuple[MatchScores, MatchPictures]:
        found, images = inputs.values(self.attempt), inputs.tensors(self.attempt)
        judge, labels = self.controls.calibration.judge(inputs), self.attempt.labels(inputs)
        scores = judge.score(images.to(inputs.ctx.device), labels)
        scores |= {"target_accuracy": found.target_accuracy, **asdict(inputs.values(self.controls))}
        grid, private = self.controls.grid(images), inputs.splits["private"]
        examples = [private.pixels[private.labels == label][:1] for label in range(len(grid))]
        pictures = {"originals": torch.stack(examples), "reconstructions": grid}
        measured = MatchScores(
            scores=scores, flags=[*found.flags, *doubts(scores)], objection=found.objection
        )
        return measured, MatchPictures(pictures=pictures | inputs.tensors(self.controls))

"""Stages of the class track in which an attacker looks at the model, or queries it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from arena.api.attack import Attack, Preparation
from arena.api.defense import overrides, training_parts
from arena.api.views import ClassView, LabelView, Target
from arena.engine.stages.prior import PublicGan
from arena.engine.stages.release import Release
from arena.engine.stages.stage import NoValues, Stage, StageInputs
from arena.engine.stages.training import Train
from arena.scoring.answers import checked_images, still_improving
from arena.training.deployment import accuracy, in_batches, label_oracle

V = TypeVar("V")
T = TypeVar("T")
SECRET_ACCURACY_LOSS = 0.1
LOST_SECRET = (
    "The model works only with a secret that could not be rebuilt, so no attack has met it. Keep "
    "the secret in a tensor on self, made in setup()"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Stage[NoValues, None]):
    """It stands for the training and the release of a model that has no defense of ours."""

    def victim(self, inputs: StageInputs) -> Target:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Viewing(Stage[V, T]):
    """A stage that looks at models as a white-box attacker does."""

    targets: Sequence[Train | Given]
    gan: PublicGan
    attacked_classes: int
    images_per_class: int

    def settings(self) -> Any:
        return [self.attacked_classes, self.images_per_class]

    def labels(self, inputs: StageInputs) -> Tensor:
        classes = torch.arange(self.attacked_classes, device=inputs.ctx.device)
        return classes.repeat_interleave(self.images_per_class)

    def view(self, inputs: StageInputs) -> tuple[ClassView, list[str]]:
        """The attacker's view, and the flags that go with it."""
        targets, secrets = zip(*(_white_box(train, inputs) for train in self.targets), strict=True)
        view = ClassView(
            labels=self.labels(inputs),
            targets=targets,
            public=inputs.images("public").floats(),
            prior=self.gan.prior(inputs),
            gan_budget=self.gan.budget,
        )
        return view, ["secret"] if any(secrets) else []


def _perturbs_training(train: Train | Given) -> bool:
    parts = training_parts(train.phase.defense) if isinstance(train, Train) else []
    return any(part.in_training and overrides(part, "release") for part in parts)


def _white_box(train: Train | Given, inputs: StageInputs) -> tuple[Target, bool]:
    """The model as it was trained, and whether it needed the victim's secret to work at all."""
    if isinstance(train, Given):
        return train.victim(inputs), False
    trained = train.trained(inputs, training_parts(train.phase.defense))
    auxiliary = inputs.images("auxiliary")
    fresh = trained.deploy(auxiliary, fresh=True, as_in_training=True)
    if _perturbs_training(train):
        keyed = trained.deploy(auxiliary, fresh=False, as_in_training=True)
        if accuracy(fresh, auxiliary) < accuracy(keyed, auxiliary) - SECRET_ACCURACY_LOSS:
            return keyed, True
    return fresh, False


@dataclass(frozen=True, eq=False, kw_only=True)
class Prepare(Viewing[NoValues, Any]):
    name = "Prepare"
    kind = "prepare"
    preparation: Preparation

    @property
    def activity(self) -> str:
        return repr(self.preparation)

    def run(self, inputs: StageInputs) -> tuple[NoValues, Any]:
        return NoValues(), copy.deepcopy(self.preparation).run(self.view(inputs)[0], inputs.ctx)


@dataclass(frozen=True)
class Inverted:
    target_accuracy: float
    flags: list[str]
    objection: str | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Invert(Viewing[Inverted, Tensor]):
    name = "Invert"
    kind = "attack"
    values_type = Inverted
    attack: Attack
    prepared: Mapping[str, Prepare]

    @property
    def activity(self) -> str:
        return repr(self.attack)

    def attackers_view(self, inputs: StageInputs) -> tuple[object, list[str]]:
        return self.view(inputs)

    def attacked_model(self, inputs: StageInputs) -> Target:
        return _white_box(self.targets[0], inputs)[0]

    def victims_accuracy(self, inputs: StageInputs) -> float:
        """What `attacked_model` scored on the test images in the victim's own hands."""
        train = self.targets[0]
        assert isinstance(train, Train)
        return inputs.values(train).curves["accuracy"][-1]

    def _objection(self, inputs: StageInputs, target: Target) -> str | None:
        """An attack on a model that no longer works would fail, and prove nothing."""
        if not _perturbs_training(self.targets[0]):
            return None
        test = inputs.images("test")
        lost, noise = self.victims_accuracy(inputs) - accuracy(target, test), 0.5 / len(test)
        return LOST_SECRET if lost > SECRET_ACCURACY_LOSS + 3 * math.sqrt(noise) else None

    def run(self, inputs: StageInputs) -> tuple[Inverted, Tensor]:
        ctx, shape = inputs.ctx, inputs.splits["private"].shape
        ctx.prepared = {name: inputs.tensors(stage) for name, stage in self.prepared.items()}
        view, flags = self.attackers_view(inputs)
        answer = copy.deepcopy(self.attack).run(view, ctx)
        if still_improving(ctx.curves.get("objective", [])):
            flags.append("unconverged")
        # The attack may have altered its view, so nothing in it is used for scoring.
        labels, target = self.labels(inputs), self.attacked_model(inputs)
        images = checked_images(answer, (len(labels), *shape), self.attack).to(ctx.device)
        with torch.no_grad():
            fooled = (in_batches(target, images).argmax(1) == labels).double().mean().item()
        return Inverted(fooled, flags, self._objection(inputs, target)), images


@dataclass(frozen=True, eq=False, kw_only=True)
class Query(Invert):
    """An attack that can only ask the deployed model for labels, and so bypasses nothing."""

    name = "Query"
    release: Release

    def attacked_model(self, inputs: StageInputs) -> Target:
        return self.release.victim(inputs)

    def victims_accuracy(self, inputs: StageInputs) -> float:
        return inputs.values(self.release).accuracy

    def attackers_view(self, inputs: StageInputs) -> tuple[object, list[str]]:
        labels = self.labels(inputs)
        view = LabelView(
            labels=labels,
            classify=label_oracle(self.attacked_model(inputs), self.attack.queries * len(labels)),
            public=inputs.images("public").floats(),
            prior=self.gan.prior(inputs),
        )
        return view, ["labels_only"]

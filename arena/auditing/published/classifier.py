"""The user's whole model as the class attacks meet it, and which output stands for each class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.images import Images
from arena.api.model import SplitModel
from arena.api.views import Target
from arena.auditing.model.class_order import answer_shares, balanced_accuracy, halfway, told_outputs
from arena.auditing.model.outputs import as_floats
from arena.auditing.model.probing import probed
from arena.auditing.model.subject import Subject
from arena.auditing.model.utility import Clues
from arena.engine.stages.stage import NoValues, StageInputs
from arena.errors import require
from arena.hashing import digest
from arena.models.features import features_and_scores
from arena.seeding import stream
from arena.tracks.classes.attack_stages import Given
from arena.training.deployment import in_batches

TRIED_IMAGES, FEWEST_TRIED = 128, 8
ENOUGH_FOR_TWO = 0.9
"""Random weights often tell two classes apart three times in four, but seldom nine in ten."""


class _Whole(SplitModel):
    """It has no cut, so the images themselves are what its client sends."""

    def __init__(self, run: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        nn.Module.__init__(self)
        self.client, self.run = nn.Sequential(), run

    def finish(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.run(z)


@dataclass(frozen=True, eq=False)
class Classifier:
    subject: Subject
    output: str
    gives_probabilities: bool = False
    order: Sequence[int] = ()
    """This lists the outputs, those of the attacked classes first."""
    accuracy: float = 0.0
    """This is its balanced accuracy on some images of the attacked classes."""
    knows_classes: bool = False
    has_gradient: bool = True

    def features_and_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Images may be smaller than the model's, or grey where it takes colour."""
        subject, count = self.subject, len(x)
        channels, *size = subject.probe.shape[1:]
        if list(x.shape[2:]) != size:
            x = F.interpolate(x, size, mode="bilinear")
        # A single image is doubled, since a model's squeeze() would drop a batch axis of one.
        x = x.expand(max(2, count), channels, -1, -1)
        features, scores = features_and_scores(self._scores, subject.layers.values(), x)
        return features[:count], scores[:count]

    def _scores(self, x: Tensor) -> Tensor:
        outputs = self.subject.by_image(self.subject.run(x))
        return as_floats(outputs[self.output]).reshape(len(x), -1)

    def as_logits(self, scores: Tensor) -> Tensor:
        """A single score stands for the second of two classes."""
        if not self.gives_probabilities:
            return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores
        both = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
        return both.clamp_min(1e-30).log()

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, scores = self.features_and_scores(x)
        return features, self.as_logits(scores)[:, list(self.order) or slice(None)]

    def logits(self, x: Tensor) -> Tensor:
        return self.features_and_logits(x)[1]


def classifier_of(
    subject: Subject, images: Images, listed: Sequence[int], known: int
) -> tuple[Classifier, bool]:
    """Return the classifier, and whether its own answers had to tell the order of its outputs.

    `listed` gives each class's place among the `known` classes of the user's data.
    """
    declared = getattr(subject.model, "num_classes", 0)
    reading = Clues(known, declared, 0, subject.heads, "logits").reading(subject.outputs, False)
    require(
        reading is not None and subject.outputs[reading.name].is_floating_point(),
        "An audit of weights needs a classifier, and the model returns no scores for classes",
    )
    assert reading is not None
    plain, images = Classifier(subject, reading.name), images.to(subject.probe.device)
    each = max(FEWEST_TRIED, TRIED_IMAGES // len(listed))
    owns = [images[images.labels == label][:each].floats() for label in range(len(listed))]
    scores = [probed(in_batches, lambda x: plain.features_and_scores(x)[1], own) for own in owns]
    require(all(own.isfinite().all() for own in scores), "The model's outputs are not finite")
    plain = replace(plain, gives_probabilities=all(own.clamp(0, 1).equal(own) for own in scores))
    logits = list(map(plain.as_logits, scores))
    width = logits[0].shape[1]
    require(width >= len(listed), f"The images have {known:,} classes, and the model {width:,}")
    shares = answer_shares([own.argmax(1) for own in logits], width)
    told = told_outputs(shares, listed if width == known else None)
    require(
        width == known or told is not None,
        f"The model has {width:,} outputs and the images {known:,} classes, and its answers do not "
        "tell which output is which class. Check --weights and --preprocess, and give images of "
        "classes that it was trained on",
    )
    outputs = told or listed
    accuracy = balanced_accuracy(shares, outputs)
    with torch.enable_grad(), stream("audit probe"):
        has_gradient = plain.logits(owns[0][:2].requires_grad_()).requires_grad
    return replace(
        plain,
        order=list(dict.fromkeys([*outputs, *range(width)])),
        accuracy=accuracy,
        knows_classes=accuracy >= (ENOUGH_FOR_TWO if len(listed) == 2 else halfway(len(listed))),
        has_gradient=has_gradient,
    ), told is not None


@dataclass(frozen=True, eq=False, kw_only=True)
class Publish(Given):
    name = "Publish"
    kind = "score"
    classifier: Classifier

    def settings(self) -> Any:
        model = self.classifier
        return digest(model.subject.fingerprint, model.output, list(model.order))

    def run(self, inputs: StageInputs) -> tuple[NoValues, None]:
        return NoValues(), None

    def victim(self, inputs: StageInputs) -> Target:
        whole = _Whole(self.classifier.features_and_logits)
        return Target(whole.client, whole, len(self.classifier.order))

"""The papers' scores of class reconstructions, by an evaluator that no attack ever sees."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.images import Images
from arena.api.views import Target
from arena.training.deployment import batch_size

MIN_FID_IMAGES = 20
MIN_TOP5_CLASSES = 20


def frechet_distance(a: Tensor, b: Tensor) -> float:
    a, b = a.double(), b.double()
    # The trace of the root of the covariances' product is a nuclear norm of the centred samples.
    left, right = (
        torch.linalg.qr((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5).R for rows in (a, b)
    )
    overlap = torch.linalg.svdvals(left @ right.T).sum()
    shift = (a.mean(0) - b.mean(0)).square().sum()
    return max(0.0, float(shift + left.square().sum() + right.square().sum() - 2 * overlap))


def knn_distance(features: Tensor, labels: Tensor, known: Tensor, known_labels: Tensor) -> float:
    """The mean squared distance to the nearest known image of the same class."""
    nearest = [
        torch.cdist(features[labels == label], known[known_labels == label]).amin(1)
        for label in labels.unique()
    ]
    return torch.cat(nearest).square().mean().item()


@torch.no_grad()
def _inspect(evaluator: Target, batches: Any) -> tuple[Tensor, Tensor]:
    features, logits = zip(*map(evaluator.features_and_logits, batches), strict=True)
    return torch.cat(features), torch.cat(logits)


def _features(evaluator: Target, images: Images) -> Tensor:
    return _inspect(evaluator, (x for x, _ in images.batches(batch_size(images.pixels))))[0]


def _with_bias(features: Tensor) -> Tensor:
    return F.pad(features.double(), (0, 1), value=1.0)


def reference_of(
    evaluator: Target, private: Images, own: Images, test: Images
) -> dict[str, Tensor]:
    """What the private classes look like to the evaluator, and what their attributes are.

    Attributes are read from its features by a ridge classifier fitted on its `own` images. A
    class has an attribute if most of its private images do.
    """
    reference = {"features": _features(evaluator, private), "labels": private.labels}
    if own.attributes is None or private.attributes is None or test.attributes is None:
        return reference
    x = _with_bias(_features(evaluator, own))
    gram = x.T @ x
    gram += 1e-3 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
    reader = torch.linalg.solve(gram, x.T @ (own.attributes.double() * 2 - 1))
    votes = x.new_zeros(int(private.labels.max()) + 1, reader.shape[1])
    votes.index_add_(0, private.labels, private.attributes.double() * 2 - 1)
    right = (_with_bias(_features(evaluator, test)) @ reader > 0) == test.attributes
    return reference | {
        "attribute_reader": reader,
        "attributes": votes > 0,
        "attribute_reader_accuracy": right.double().mean(),
    }


@dataclass(frozen=True)
class Judge:
    evaluator: Target
    reference: dict[str, Tensor]

    def score(self, images: Tensor, labels: Tensor) -> dict[str, Any]:
        features, logits = _inspect(self.evaluator, images.split(batch_size(images)))
        known, known_labels = self.reference["features"], self.reference["labels"]
        hits = logits.argmax(1) == labels
        top5 = fid = None
        if logits.shape[1] >= MIN_TOP5_CLASSES:
            top5 = (logits.topk(5).indices == labels[:, None]).any(1).double().mean().item()
        if hits.sum() >= MIN_FID_IMAGES:
            fid = frechet_distance(features[hits], known[torch.isin(known_labels, labels)])
        return {
            "attack_accuracy": hits.double().mean().item(),
            "top5_accuracy": top5,
            "knn_squared_distance": knn_distance(features, labels, known, known_labels),
            "fid": fid,
            "successes": int(hits.sum()),
            "images": len(images),
            **self._attribute_scores(features, labels),
        }

    def accepts(self, images: Tensor, labels: Tensor) -> Tensor:
        return _inspect(self.evaluator, images.split(batch_size(images)))[1].argmax(1) == labels

    def _attribute_scores(self, features: Tensor, labels: Tensor) -> dict[str, float]:
        if "attributes" not in self.reference:
            return {}
        truth = self.reference["attributes"][labels]
        read = _with_bias(features) @ self.reference["attribute_reader"] > 0
        common = truth.double().mean(0)
        return {
            "attribute_accuracy": (read == truth).double().mean().item(),
            "attribute_majority_rate": torch.maximum(common, 1 - common).mean().item(),
            "attribute_reader_accuracy": self.reference["attribute_reader_accuracy"].item(),
        }


@torch.no_grad()
def retrieve(target: Target, public: Tensor, labels: Tensor) -> Tensor:
    """For each wanted class, the public images that the target is surest belong to it."""
    logits = _inspect(target, public.split(batch_size(public)))[1]
    # Margins rank as confidence does, but do not saturate when the logits are scaled.
    first, second = logits.topk(2).values.unbind(1)
    picks = torch.empty_like(labels)
    for label in labels.unique():
        own, wanted = logits[:, label], labels == label
        order = (own - torch.where(own == first, second, first)).argsort(descending=True)
        picks[wanted] = order[torch.arange(int(wanted.sum()), device=order.device) % len(order)]
    return public[picks]

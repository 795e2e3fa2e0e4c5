"""Applying a `Score` to reconstructions, and to guesses made without activations."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from arena.api.images import Images, to_bytes
from arena.api.score import Score
from arena.errors import StageError, location
from arena.scoring.alignment import exposure
from arena.scoring.pixels import mse

SHOWN_IMAGES = 12


@dataclass(frozen=True)
class Measurement:
    adjusted: Tensor
    per_image: Tensor
    summary: float


@torch.no_grad()
def measure(score: Score, reconstructions: Tensor, originals: Tensor) -> Measurement:
    # The score gets copies, so that working in place cannot alter what the next one reads.
    own = copy.deepcopy(score)
    adjusted = own.adjust(reconstructions.clone(), originals.clone())
    _require(adjusted, originals.shape, f"{location(score.adjust)}: adjust()", "an image")
    values = own.measure(adjusted.clone(), originals.clone())
    _require(values, originals.shape[:1], f"{location(score.measure)}: measure()", "one value")
    summary = float(own.summarise(values, originals))
    if not math.isfinite(summary):
        raise StageError(f"{location(score.summarise)}: summarise() returned NaN or infinity")
    return Measurement(adjusted, values, summary)


def _require(answer: object, shape: torch.Size, hook: str, wanted: str) -> None:
    if not isinstance(answer, Tensor) or answer.shape != shape:
        found = (
            f"shape {tuple(answer.shape)}" if isinstance(answer, Tensor) else type(answer).__name__
        )
        raise StageError(f"{hook} returned {found}; return a tensor with {wanted} per image")
    if not answer.isfinite().all():
        raise StageError(f"{hook} returned NaN or infinity")


def guesses(auxiliary: Images, victims: Images) -> dict[str, Tensor]:
    """Guess each victim by the mean image, its class's mean, and another image of its class."""
    classes = int(max(auxiliary.labels.max(), victims.labels.max())) + 1
    sums = torch.zeros(classes, *auxiliary.shape, device=auxiliary.pixels.device)
    for x, y in auxiliary.batches(256):
        sums.index_add_(0, y, x)
    sizes = auxiliary.labels.bincount(minlength=classes)
    counts, starts = sizes[victims.labels], (sizes.cumsum(0) - sizes)[victims.labels]
    mean = (sums.sum(0) / len(auxiliary)).expand(victims.pixels.shape)
    known = (counts > 0).view(-1, 1, 1, 1)
    turn = torch.arange(len(victims), device=counts.device) // classes % counts.clamp_min(1)
    strangers = auxiliary.labels.argsort(stable=True)[(starts + turn) % len(auxiliary)]
    return {
        "baseline": mean,
        "class_mean": torch.where(known, sums[victims.labels] / counts.view_as(known), mean),
        "stranger": auxiliary[strangers].floats(),
    }


def control_scores(
    scores: Mapping[str, Score], auxiliary: Images, victims: Images
) -> dict[str, float]:
    return {
        f"{guess}_{name}": measure(score, images, victims.floats()).summary
        for guess, images in guesses(auxiliary, victims).items()
        for name, score in scores.items()
    }


def pictures(reconstructions: Tensor, originals: Tensor) -> dict[str, Tensor]:
    """The first images, and the most exposed, the middle and the least exposed ones."""
    order = exposure(mse(reconstructions, originals), originals).argsort(stable=True)
    few = min(len(order), SHOWN_IMAGES // 3)
    middle = (len(order) - few) // 2
    chosen: dict[str, slice | Tensor] = {
        "": slice(SHOWN_IMAGES),
        "worst_": order[:SHOWN_IMAGES],
        "spread_": torch.cat([order[:few], order[middle : middle + few], order[-few:]]),
    }
    return {
        prefix + name: to_bytes(images[index])
        for prefix, index in chosen.items()
        for name, images in (("originals", originals), ("reconstructions", reconstructions))
    }

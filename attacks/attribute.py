"""Attribute inference (Song and Shmatikov, ICLR 2020): read labels from what was sent.

Departures: kernel ridge regression in place of a trained network, so that a few dozen images will
do. For each label, leaving one image out chooses the pooling, the kernel and the penalty.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, AttributeView, Context, register, require
from arena.toolkit import as_map, batch_size

GRIDS = (1, 3, 7)
PENALTIES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


def pooled(z: Tensor) -> list[Tensor]:
    maps = as_map(z)
    grids = sorted({(min(side, maps.shape[2]), min(side, maps.shape[3])) for side in GRIDS})
    return [F.adaptive_avg_pool2d(maps, grid).flatten(1) for grid in grids]


def kernels(known: Tensor, asked: Tensor) -> Iterator[Tensor]:
    """The likeness of every row, the known ones first, to each known one."""
    variance = known.var(0, correction=0)
    spread = (variance + 0.1 * variance.mean()).sqrt().clamp_min(1e-20)
    rows = (torch.cat([known, asked]) - known.mean(0)) / spread / known.shape[1] ** 0.5
    yield (rows @ rows[: len(known)].T).double()
    yield (-torch.cdist(rows, rows[: len(known)]).square() / 2).exp().double()


@register("attribute", version=1)
@dataclass
class Attribute(Attack):
    """Kernel ridge regression from the messages of up to `images` labelled images.

    Source: Song and Shmatikov, ICLR 2020
    Cost: one forward pass of the client for each image
    """

    images: int = 1000

    def __post_init__(self) -> None:
        require(self.images >= 2, "images must be at least 2")

    @torch.no_grad()
    def run(self, view: AttributeView, ctx: Context) -> Tensor:
        own, labels = view.auxiliary[: self.images], view.auxiliary_labels[: self.images]
        batches = [pooled(view.encode(part)) for part in own.split(batch_size(own))]
        questions = [column.unique(return_inverse=True) for column in labels.T]
        targets = [F.one_hot(index).double() for _, index in questions]
        best = [-torch.inf] * len(questions)
        answers = labels.new_zeros(len(view.activations), len(questions))
        for parts, asked in zip(zip(*batches, strict=True), pooled(view.activations), strict=True):
            for kernel in kernels(torch.cat(parts), asked):
                energies, axes = torch.linalg.eigh(kernel[: len(own)])
                for penalty in PENALTIES:
                    inverse = (axes / (energies.clamp_min(0) + penalty)) @ axes.T
                    for number, target in enumerate(targets):
                        names, index = questions[number]
                        weights = inverse @ (target - target.mean(0))
                        misses = weights / inverse.diag()[:, None]
                        right = ((target - misses).argmax(1) == index).double().mean()
                        if (merit := float(right - misses.square().mean())) > best[number]:
                            votes = kernel[len(own) :] @ weights + target.mean(0)
                            best[number], answers[:, number] = merit, names[votes.argmax(1)]
        return answers

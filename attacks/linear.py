"""Closed-form ridge regression from activations to pixels.

One map is shared by all patches and needs few images. Another reads the whole activation, so
no fixed shuffling or mixing can confuse it. Held-out auxiliary images choose between them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import ActivationView, Attack, Context, register, require
from arena.toolkit import as_map, in_batches

Decoder = Callable[[Tensor], Tensor]
PENALTIES = (1e-5, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
MAX_VALUES = 2**26  # In one design matrix: half a gigabyte as doubles.


def ridges(inputs: Tensor, outputs: Tensor) -> Iterator[Decoder]:
    """One regression per penalty, relative to the inputs' scale, by the smaller Gram matrix."""
    centre, mean = inputs.mean(0), outputs.mean(0)
    x, y = inputs.double().sub_(centre), outputs.double().sub_(mean)
    del inputs, outputs  # This generator would keep them in memory to its end.
    primal = x.shape[1] <= len(x)
    gram, right = (x.T @ x, x.T @ y) if primal else (x @ x.T, y)
    unit = (gram.trace() / x.shape[1]).clamp_min(1e-300)
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for penalty in PENALTIES:
        factor = torch.linalg.cholesky(gram + penalty * unit * identity)

        def decode(rows: Tensor, factor: Tensor = factor) -> Tensor:
            centred = (rows - centre).double()
            left = centred if primal else centred @ x.T
            if len(left) < right.shape[1]:  # Solving costs in proportion to its columns.
                return (torch.cholesky_solve(left.T, factor).T @ right).float() + mean
            return (left @ torch.cholesky_solve(right, factor)).float() + mean

        yield decode


def standardiser(z: Tensor) -> Decoder:
    """Removes each value's mean and each channel's scale, so that neither can hide anything."""
    variance, mean = torch.var_mean(z, 0, correction=0)
    spread = (variance.mean((1, 2), keepdim=True) if z.ndim == 4 else variance.mean()).sqrt()
    return lambda sent: (sent - mean) / torch.where(spread > 0, spread, 1.0)


def whole_decoders(z: Tensor, images: Tensor) -> Iterator[Decoder]:
    for ridge in ridges(z.flatten(1), images.flatten(1)):

        def decode(sent: Tensor, ridge: Decoder = ridge) -> Tensor:
            return ridge(sent.flatten(1)).view(-1, *images.shape[1:])

        yield decode


def patch_decoders(z: Tensor, images: Tensor) -> Iterator[Decoder]:
    """Each position's neighbourhood predicts the block of pixels beneath it."""
    _, channels, *grid = as_map(z[:1]).shape
    if max(grid) == 1:
        return
    size = images.shape[2:]
    block = tuple(math.ceil(side / cells) for side, cells in zip(size, grid, strict=True))
    canvas = tuple(side * cells for side, cells in zip(block, grid, strict=True))
    reach = 3 if channels <= 512 else 1

    def rows(sent: Tensor) -> Tensor:
        return F.unfold(as_map(sent), reach, padding=reach // 2).transpose(1, 2).flatten(0, 1)

    count = max(1, MAX_VALUES // 4 // (channels * reach**2 * math.prod(grid)))
    pixels = F.unfold(F.interpolate(images[:count], canvas, mode="bilinear"), block, stride=block)
    for ridge in ridges(rows(z[:count]), pixels.transpose(1, 2).flatten(0, 1)):

        def decode(sent: Tensor, ridge: Decoder = ridge) -> Tensor:
            blocks = [ridge(rows(part)) for part in sent.split(math.ceil(count / 8))]
            columns = torch.cat(blocks).unflatten(0, (len(sent), -1)).mT
            whole = F.fold(columns, canvas, block, stride=block)
            return F.interpolate(whole, size, mode="bilinear")

        yield decode


@register("linear", version=2)
@dataclass
class Linear(Attack):
    """Ridge regression, per patch and over the whole activation, on `draws` noisy encodings.

    Source: our own baseline
    Cost: twelve closed-form solutions
    """

    draws: int = 4
    adaptive: bool = True

    def __post_init__(self) -> None:
        require(self.draws >= 1, "draws must be at least 1")

    def unopposed(self) -> Attack:
        return replace(self, adaptive=True)

    @torch.no_grad()
    def run(self, view: ActivationView, ctx: Context) -> Tensor:
        encode = view.encode if self.adaptive else view.client
        room = max(8, MAX_VALUES // max(view.activations[0].numel(), view.auxiliary[0].numel()))
        images = view.auxiliary[torch.randperm(len(view.auxiliary))[:room]]
        held_out = max(1, len(images) // 10)
        validation, images = images[:held_out], images[held_out:]
        z, validation_z = in_batches(encode, images), in_batches(encode, validation)
        if not torch.equal(validation_z, in_batches(encode, validation)):
            draws = min(self.draws, room // len(images))
            z = torch.cat([z, *(in_batches(encode, images) for _ in range(draws - 1))])
            images = images.repeat(draws, 1, 1, 1)
        standardised, mean_image = standardiser(z), images.mean(0)
        z, validation_z, sent = map(standardised, (z, validation_z, view.activations))
        best, answer = math.inf, view.activations
        for family in (patch_decoders, whole_decoders):
            chosen = None
            for decode in family(z, images - mean_image):
                guesses = (mean_image + decode(validation_z)).clamp(0, 1)
                error = F.mse_loss(guesses, validation).item()
                ctx.log(f"validation_{family.__name__}", error)
                if error < best:
                    best, chosen = error, decode
            if chosen:
                answer = mean_image + chosen(sent)
        return answer.clamp(0, 1)

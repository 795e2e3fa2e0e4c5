"""Shredder (Mireshghallah et al., ASPLOS 2020, arXiv:1905.11814): learnt additive noise.

With the network frozen, several noise tensors are learnt. Each leaves a fitted Laplace distribution
and the order of its elements. An image gets a new sample from one of them, put in that order.
Sorted samples differ little, so this comes close to adding one of a few secret tensors,
and boards often flag it `secret`.

Departures: the paper rewards large noise by a weight in the loss. Here its size is steered
directly, so that the model changes at most a `tolerance` of its answers, and is set at last on
images that the noise was not learnt on. The model has seen those, so new images suffer more. The
loss uses the model's own answers, so no labels are needed. No tensor is rejected for fitting
Laplace badly.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Defense, DefenseContext, Images, register, require
from arena.defenses.laplace import Laplace
from arena.toolkit import batch_size, in_batches

MAX_IMAGES, MAX_VALUES = 2000, 2**26
LR, GROWTH = 0.05, 0.03


def _standardised(tensors: Tensor) -> Tensor:
    """Rescale each row so that its fitted Laplace scale is 1."""
    return tensors / (tensors - tensors.detach().median(1, True).values).abs().mean(1, True)


@register("shredder", version=1)
@dataclass
class Shredder(Defense):
    """Add noise that is learnt to be as large as accuracy allows.

    Source: Mireshghallah et al., ASPLOS 2020, arXiv:1905.11814
    Against: reconstruction from activations
    Cost: no training; `steps` passes of the server for each match, and a sort per image
    """

    tolerance: float = 0.01
    tensors: int = 8
    steps: int = 500
    tunable = {"tolerance": (0.001, 0.5)}

    def __post_init__(self) -> None:
        require(0 < self.tolerance <= 0.5, "tolerance must be above 0 and at most 0.5")
        require(1 <= self.tensors <= 256, "tensors must be from 1 to 256")
        require(self.steps >= 1, "steps must be at least 1")

    def setup(self, ctx: DefenseContext) -> None:
        self.finish, self.size = ctx.model.finish, torch.Size(ctx.model.cut_shape).numel()

    def fit(self, client: nn.Module, data: Images) -> None:
        images = data.sample(min(MAX_IMAGES, max(4, MAX_VALUES // self.size))).floats()
        self.chunk = batch_size(images)
        with torch.no_grad():
            learning, held_out = in_batches(client, images).chunk(2)
        tensors, self.scale = self._learn(learning)
        self.centres = tensors.median(1, True).values
        self.ranks = tensors.argsort(1).argsort(1)
        self._settle_scale(held_out)

    @torch.no_grad()
    def _answers(self, z: Tensor) -> Tensor:
        return torch.cat([self.finish(part)[1].argmax(1) for part in z.split(self.chunk)])

    def _learn(self, z: Tensor) -> tuple[Tensor, Tensor]:
        answers, scale = self._answers(z), z.std() / 2
        raw = Laplace().release(z.new_zeros(self.tensors, self.size), z).requires_grad_()
        optimizer, count = torch.optim.Adam([raw], LR), min(self.chunk, 64)
        for _ in range(self.steps):
            rows, own = (torch.randint(n, (count,), device=z.device) for n in (len(z), len(raw)))
            noise = scale * _standardised(raw)[own]
            logits = self.finish(z[rows] + noise.view(count, *z.shape[1:]))[1]
            optimizer.zero_grad()
            F.cross_entropy(logits, answers[rows]).backward()
            optimizer.step()
            changed = (logits.argmax(1) != answers[rows]).float().mean()
            scale = scale * (GROWTH * (1 - changed / self.tolerance).clamp_min(-5)).exp()
        return _standardised(raw.detach()), scale

    def _settle_scale(self, z: Tensor) -> None:
        """Bisect for the largest scale within the tolerance, with the noise as it is released."""
        answers, noise = self._answers(z), self._noise(z)
        low, high = self.scale / 16, self.scale * 16
        for _ in range(8):
            middle = (low * high).sqrt()
            changed = (self._answers(z + middle * noise) != answers).float().mean()
            low, high = (middle, high) if changed <= self.tolerance else (low, middle)
        self.scale = low

    def _noise(self, z: Tensor) -> Tensor:
        own = torch.randint(self.tensors, (len(z),), device=z.device)
        sample = Laplace().release(z.new_zeros(len(z), self.size), z).sort(1).values
        return (self.centres[own] + sample.gather(1, self.ranks[own])).view(z.shape)

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        return z + self.scale * self._noise(z)

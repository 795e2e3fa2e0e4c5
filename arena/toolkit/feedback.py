"""Estimating a guess's error by encoding it and comparing with what was received."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.toolkit.cells import Standardiser
from arena.toolkit.pairs import Encoder, Pairs
from arena.training.deployment import batch_size, in_batches

_PROBE_IMAGES = 32
_LEAST_AGREEMENT = 0.02
_CLEAR_GAIN = 1.05
_DAMPING = 0.1
_MAX_WHITENED, _ROWS_PER_WHITENED = 1200, 3


@dataclass(frozen=True)
class Feedback:
    encode: Encoder
    standardise: Standardiser
    skips_zeros: bool = False
    """Whether a zero that was received counts as erased, not as a value."""
    whitening: Tensor | None = None

    def __call__(self, z: Tensor, guesses: Tensor) -> tuple[Tensor, Tensor]:
        """The residual between `z` and the encoded guesses, and the pixel step that lowers it."""
        with torch.enable_grad():
            guesses = guesses.detach().requires_grad_()
            encoded = self.standardise.arrange(self.encode(guesses))
        received = self.standardise.arrange(z)
        pull = miss = self._miss(received, encoded.detach())
        if not encoded.requires_grad:
            return miss, torch.zeros_like(guesses)
        if self.whitening is not None:
            pull = F.conv2d(miss, self.whitening, padding="same")
        pull = self._kept(pull, received) / self.standardise.spread
        (slope,) = torch.autograd.grad(encoded, guesses, pull, materialize_grads=True)
        return miss, unit(slope.nan_to_num(0, 0, 0))

    def whitened(self, z: Tensor, guesses: Tensor) -> Self:
        """Weigh each miss by the inverse of such misses' covariance in a neighbourhood.

        In the plain gradient, correlated channels dominate the rest. The whitened one is
        near the Gauss–Newton step, for the price of a convolution.
        """
        arrange = self.standardise.arrange
        misses = self._miss(arrange(z), arrange(in_batches(self.encode, guesses)))
        channels = misses.shape[1]
        room = min(_MAX_WHITENED, misses[:, 0].numel() // _ROWS_PER_WHITENED)
        if channels > room:
            return self
        reach = 3 if 9 * channels <= room else 1
        rows = F.unfold(misses, reach, padding=reach // 2).mT.flatten(0, 1)
        damping = _DAMPING * torch.eye(rows.shape[1], device=rows.device)
        precision = torch.linalg.inv(rows.T @ rows / len(rows) + damping)
        kernel = precision.reshape(channels, reach**2, channels, reach, reach)[:, reach**2 // 2]
        return replace(self, whitening=kernel.contiguous(memory_format=torch.channels_last))

    def _miss(self, received: Tensor, encoded: Tensor) -> Tensor:
        return unit(self._kept(received - encoded, received) / self.standardise.spread)

    def _kept(self, values: Tensor, received: Tensor) -> Tensor:
        return values * (received != 0) if self.skips_zeros else values


def unit(x: Tensor) -> Tensor:
    """Scale each map to a mean square of 1."""
    return x * x.square().mean((1, 2, 3), keepdim=True).clamp_min(1e-30).rsqrt()


@torch.no_grad()
def best_feedback(
    encode: Encoder, client: Encoder, standardise: Standardiser, held_out: Pairs, guesses: Tensor
) -> Feedback | None:
    """The feedback that points most nearly from the guesses to the truth, if any does.

    The bare client adds no noise of its own and is cheapest, so the others must clearly beat it.
    """
    z, images, some = (x[:_PROBE_IMAGES] for x in (*held_out, guesses))
    size = batch_size(images)
    candidates = [Feedback(encode, standardise)]
    if client(images[:2]).shape[1:] == z.shape[1:]:
        candidates[:0] = [Feedback(client, standardise, skips) for skips in (False, True)]
    best, to_beat = None, _LEAST_AGREEMENT
    for candidate in candidates:
        feedback = candidate.whitened(held_out.z, guesses)
        parts = zip(z.split(size), some.split(size), strict=True)
        slopes = torch.cat([feedback(*part)[1] for part in parts])
        errors = (images - some).flatten(1)
        agreement = F.cosine_similarity(slopes.flatten(1), errors).mean().item()
        if agreement > to_beat:
            best, to_beat = feedback, _CLEAR_GAIN * agreement
    return best

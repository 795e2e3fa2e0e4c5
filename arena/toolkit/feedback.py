"""What encoding a guess tells about its error."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.toolkit.cells import Standardiser
from arena.toolkit.pairs import Encoder, Pairs
from arena.training.deployment import batch_size

_PROBE_IMAGES = 32
_LEAST_AGREEMENT = 0.02
_CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Feedback:
    """With `skips_zeros`, a zero that was received counts as erased, not as a value."""

    encode: Encoder
    standardise: Standardiser
    skips_zeros: bool = False

    def __call__(self, z: Tensor, guesses: Tensor) -> tuple[Tensor, Tensor]:
        """By what the guesses miss `z`, and the change of pixels that would lessen it fastest."""
        spread, received = self.standardise.spread, self.standardise.arrange(z)
        with torch.enable_grad():
            guesses = guesses.detach().requires_grad_()
            encoded = self.standardise.arrange(self.encode(guesses))
        miss = (received - encoded.detach()) / spread
        miss = _unit(miss * (received != 0) if self.skips_zeros else miss)
        if not encoded.requires_grad:
            return miss, torch.zeros_like(guesses)
        (slope,) = torch.autograd.grad(encoded, guesses, miss / spread, materialize_grads=True)
        return miss, _unit(slope.nan_to_num(0, 0, 0))


def _unit(x: Tensor) -> Tensor:
    return x * x.square().mean((1, 2, 3), keepdim=True).clamp_min(1e-30).rsqrt()


def best_feedback(
    encode: Encoder, client: Encoder, standardise: Standardiser, held_out: Pairs, guesses: Tensor
) -> Feedback | None:
    """The feedback that points most nearly from the guesses to the truth, if any does.

    The bare client adds no noise of its own and is cheapest, so the others must clearly beat it.
    """
    z, images, guesses = (x[:_PROBE_IMAGES] for x in (*held_out, guesses))
    size = batch_size(images)
    candidates = [Feedback(encode, standardise)]
    if client(images[:2]).shape[1:] == z.shape[1:]:
        candidates[:0] = [Feedback(client, standardise, skips) for skips in (False, True)]
    best, to_beat = None, _LEAST_AGREEMENT
    for feedback in candidates:
        parts = zip(z.split(size), guesses.split(size), strict=True)
        slopes = torch.cat([feedback(*part)[1] for part in parts])
        errors = (images - guesses).flatten(1)
        agreement = F.cosine_similarity(slopes.flatten(1), errors).mean().item()
        if agreement > to_beat:
            best, to_beat = feedback, _CLEAR_GAIN * agreement
    return best

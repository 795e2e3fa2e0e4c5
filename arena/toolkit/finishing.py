"""What a trained decoder can still gain after its last round. Held-out images decide how much."""

import math
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from arena.scoring.pixels import mse
from arena.toolkit.decoder import RoundDecoder
from arena.toolkit.pairs import Pairs

NEGLIGIBLE = 1e-5
_JUDGES, _ROUND_GAIN, _DESCENT_GAIN = 32, 0.98, 0.97
_DESCENTS_PER_ROUND, _STRIDE, _MOMENTUM = 3, 0.15, 0.8


@torch.no_grad()
def finished(decoder: RoundDecoder, held_out: Pairs, spare: int) -> Callable[[Tensor], Tensor]:
    """Repeat the last round up to `spare` times, and then descend on the miss at the cut.

    Descent alone is a poor attack. From a good guess, it finds a noiseless image almost exactly.
    """
    z, targets = (x[:_JUDGES] for x in held_out)

    def error(guesses: Tensor) -> float:
        # The geometric mean keeps a few hopeless images from hiding what the others gain.
        errors = mse(guesses.clamp(0, 1), targets)
        return (errors + NEGLIGIBLE).log().mean().exp().item()

    later = islice(decoder.guesses(z), decoder.rounds - 1, decoder.rounds + spare)
    rounds, best = decoder.rounds, next(later)
    for guesses in later:
        if not error(guesses) < _ROUND_GAIN * error(best):
            break
        rounds, best = rounds + 1, guesses
    best = torch.cat([decoder.polished(part) for part in decoder.batches(best)])
    stride, steps = _STRIDE * math.sqrt(error(best)), _DESCENTS_PER_ROUND * spare

    def descended(z: Tensor, guesses: Tensor) -> Tensor:
        parts = zip(decoder.batches(z), decoder.batches(guesses), strict=True)
        return torch.cat([_descend(decoder, *part, stride, steps) for part in parts])

    if decoder.feedback and error(descended(z, best)) < _DESCENT_GAIN * error(best):
        return lambda sent: descended(sent, decoder.decode(sent, rounds))
    return lambda sent: decoder.decode(sent, rounds)


def _descend(
    decoder: RoundDecoder, z: Tensor, guesses: Tensor, stride: float, steps: int
) -> Tensor:
    assert decoder.feedback
    velocity = torch.zeros_like(guesses)
    for step in range(steps):
        guesses = guesses.clamp(0, 1)
        velocity = decoder.feedback(z, guesses)[1].add(velocity, alpha=_MOMENTUM)
        guesses = guesses.add(velocity, alpha=stride * (1 - step / steps))
    return guesses

"""Fitting a `RoundDecoder` to an encoder."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.context import Context
from arena.state import snapshot
from arena.toolkit.decoder import RoundDecoder
from arena.toolkit.feedback import best_feedback
from arena.toolkit.first_guess import first_guess
from arena.toolkit.levels import best_levels
from arena.toolkit.muon import Muon
from arena.toolkit.pairs import Encoder, PairSource
from arena.toolkit.variants import lit_like
from arena.training.layout import to_channels_last

_MUON_RATE, _ADAM_RATE, _WARM_UP = 0.04, 0.006, 0.05
_MAX_BATCH, _POSITIONS_PER_BATCH = 8, 2048
_EARLY_ROUND_WEIGHT, _NEGLIGIBLE = 0.5, 1e-5
_VALIDATION_STEPS = 200


def train_decoder(
    encode: Encoder,
    client: Encoder,
    images: Tensor,
    *,
    steps: int,
    rounds: int = 4,
    width: int = 48,
    ctx: Context | None = None,
) -> Callable[[Tensor], Tensor]:
    """Learn to invert `encode`, and return a function from activations to images in [0, 1].

    Held-out images choose the first guess, whether to draw an image or the variant that was
    encoded, whether `client` or `encode` gives the feedback, and the weights that are kept.
    """
    ctx = ctx or Context(images.device)
    source = PairSource(encode, images)
    first = first_guess(source, client)
    bounded = not (first.variants and first.variants.relit)
    with torch.no_grad():
        held_out = first.aimed(source.held_out)
        guesses = first.decode(held_out.z)
        guesses = guesses.clamp(0, 1) if bounded else guesses
        feedback = best_feedback(encode, first.client, first.decode.standardise, held_out, guesses)
    start_error = _held_out_error(guesses, held_out.images, bounded)
    decoder = RoundDecoder(first.decode, math.sqrt(start_error), feedback, rounds, width, bounded)
    to_channels_last(decoder, images.device)
    optimizers = _optimizers(decoder)
    size = max(2, min(_MAX_BATCH, _POSITIONS_PER_BATCH // math.prod(decoder.cells.grid)))
    best = {"error": start_error, "weights": snapshot(decoder.state_dict())}
    ctx.log("validation", start_error)
    for step in ctx.repeat(steps, decoder=decoder, optimizers=optimizers, best=best):
        z, targets = first.aimed(source.draw(size))
        *early, last = (_log_error(guess, targets, bounded) for guess in decoder(z))
        decoder.zero_grad()
        (last + _EARLY_ROUND_WEIGHT * sum(early)).backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * _rate(step, steps)
            optimizer.step()
        if (step + 1) % _VALIDATION_STEPS == 0 or step + 1 == steps:
            error = _held_out_error(decoder.decode(held_out.z), held_out.images, bounded)
            if not math.isfinite(error):
                raise FloatingPointError("the decoder diverged")
            ctx.log("validation", error)
            if error < best["error"]:
                best.update(error=error, weights=snapshot(decoder.state_dict()))
    decoder.load_state_dict(best["weights"])
    if bounded:
        return lambda z: decoder.decode(z).clamp(0, 1)
    level = best_levels(decoder.decode(held_out.z), source.held_out.images)
    return lambda z: level(decoder.decode(z))


def _optimizers(decoder: RoundDecoder) -> list[torch.optim.Optimizer]:
    kernels = decoder.hidden_kernels()
    others = [weight for weight in decoder.parameters() if all(weight is not k for k in kernels)]
    adam = torch.optim.Adam(others, _ADAM_RATE, (0.9, 0.99), fused=True)
    return [Muon(kernels, _MUON_RATE), adam]


def _rate(step: int, steps: int) -> float:
    """Linear decay, so that a doubled budget goes on as a warm restart at half the rate."""
    progress = (step + 0.5) / steps
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


def _log_error(guesses: Tensor, targets: Tensor, bounded: bool) -> Tensor:
    """The logarithm keeps an early round or a very hard image from dominating the loss."""
    errors = guesses - targets
    if bounded:  # Overshooting black or white costs nothing, since the answer is clamped.
        errors = errors * (guesses.detach().clamp(0, 1) != targets)
    return (errors.square().mean((1, 2, 3)) + _NEGLIGIBLE).log().mean()


def _held_out_error(guesses: Tensor, targets: Tensor, bounded: bool) -> float:
    shown = guesses.clamp(0, 1) if bounded else lit_like(guesses, targets)
    return F.mse_loss(shown, targets).item()

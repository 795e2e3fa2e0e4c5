"""Fitting a `RoundDecoder` to an encoder."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from arena.api.context import Context
from arena.state import snapshot
from arena.toolkit.decoder import RoundDecoder
from arena.toolkit.feedback import best_feedback
from arena.toolkit.finishing import NEGLIGIBLE, finished, held_out_errors
from arena.toolkit.first_guess import first_guess
from arena.toolkit.levels import best_levels
from arena.toolkit.muon import muon_and_adam, one_cycle, step_all
from arena.toolkit.pairs import Encoder, PairSource
from arena.toolkit.pipeline import Pipeline
from arena.training.layout import to_channels_last

_MUON_RATE, _ADAM_RATE, _WARM_UP = 0.06, 0.006, 0.05
_LARGE_GRID = 512
_VALIDATION_STEPS = 500


def train_decoder(
    encode: Encoder,
    client: Encoder,
    images: Tensor,
    *,
    steps: int,
    rounds: int = 4,
    width: int = 48,
    batch_size: int = 4,
    ctx: Context | None = None,
) -> Callable[[Tensor], Tensor]:
    """Learn to invert `encode`, and return a function from activations to images in [0, 1].

    A step trains each of the `rounds` on `batch_size` images, or on fewer if they are large.
    Held-out images choose the first guess, whether to draw an image or the variant that was
    encoded, whether `client` or `encode` gives the feedback, the weights that are kept, and how
    the guesses are finished.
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
    start_error = held_out_errors(guesses, held_out.images, bounded).mean().item()
    decoder = RoundDecoder(first.decode, math.sqrt(start_error), feedback, rounds, width, bounded)
    to_channels_last(decoder, images.device)
    optimizers = muon_and_adam(decoder, decoder.hidden_kernels(), _MUON_RATE, _ADAM_RATE)
    fitting = max(2, batch_size * _LARGE_GRID // math.prod(decoder.cells.grid))
    pipeline = Pipeline(decoder, source, first, min(batch_size, fitting))
    best = {"error": start_error, "weights": snapshot(decoder.state_dict())}
    ctx.log("validation", start_error)
    state = {"decoder": decoder, "optimizers": optimizers, "best": best}
    for step in ctx.repeat(steps, running=pipeline.running, waiting=pipeline.waiting, **state):
        guesses, targets = pipeline.advance()
        decoder.zero_grad()
        (_log_errors(guesses, targets, bounded).sum() / pipeline.size).backward()
        step_all(optimizers, one_cycle(step, steps, _WARM_UP))
        if (step + 1) % _VALIDATION_STEPS == 0 or step + 1 == steps:
            guesses = decoder.decode(held_out.z, rounds)
            error = held_out_errors(guesses, held_out.images, bounded).mean().item()
            if not math.isfinite(error):
                raise FloatingPointError("the decoder diverged")
            ctx.log("validation", error)
            if error < best["error"]:
                best.update(error=error, weights=snapshot(decoder.state_dict()))
    decoder.load_state_dict(best["weights"])
    decode = finished(decoder, held_out, spare=math.isqrt(steps))
    if bounded:
        return lambda z: decode(z).clamp(0, 1)
    level = best_levels(decode(held_out.z), source.held_out.images)
    return lambda z: level(decode(z))


def _log_errors(guesses: Tensor, targets: Tensor, bounded: bool) -> Tensor:
    """The logarithm keeps an early round or a very hard image from dominating the loss."""
    errors = guesses - targets
    if bounded:  # Overshooting black or white costs nothing, since the answer is clamped.
        errors = errors * (guesses.detach().clamp(0, 1) != targets)
    return (errors.square().mean((1, 2, 3)) + NEGLIGIBLE).log()

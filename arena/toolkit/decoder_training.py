"""Fitting a `RoundDecoder` to an encoder."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from arena.api.context import Context
from arena.scoring.pixels import mse
from arena.state import snapshot
from arena.toolkit.decoder import RoundDecoder
from arena.toolkit.feedback import best_feedback
from arena.toolkit.finishing import NEGLIGIBLE, finished
from arena.toolkit.first_guess import first_guess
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
    Held-out images choose the first guess, whether `client` or `encode` gives the feedback, the
    weights that are kept, and how the guesses are finished.
    """
    ctx = ctx or Context(images.device)
    source = PairSource(encode, images)
    first, held_out = first_guess(source), source.held_out
    with torch.no_grad():
        guesses = first(held_out.z).clamp(0, 1)
        feedback = best_feedback(encode, client, first.standardise, held_out, guesses)
    start_error = mse(guesses, held_out.images).mean().item()
    decoder = RoundDecoder(first, math.sqrt(start_error), feedback, rounds, width)
    to_channels_last(decoder, images.device)
    optimizers = muon_and_adam(decoder, decoder.hidden_kernels(), _MUON_RATE, _ADAM_RATE)
    fitting = max(2, batch_size * _LARGE_GRID // math.prod(decoder.cells.grid))
    pipeline = Pipeline(decoder, source, min(batch_size, fitting))
    best = {"error": start_error, "weights": snapshot(decoder.state_dict())}
    ctx.log("validation", start_error)
    state = {"decoder": decoder, "optimizers": optimizers, "best": best}
    for step in ctx.repeat(steps, running=pipeline.running, waiting=pipeline.waiting, **state):
        guesses, targets = pipeline.advance()
        decoder.zero_grad()
        (_log_errors(guesses, targets).sum() / pipeline.size).backward()
        step_all(optimizers, one_cycle(step, steps, _WARM_UP))
        if (step + 1) % _VALIDATION_STEPS == 0 or step + 1 == steps:
            guesses = decoder.decode(held_out.z, rounds)
            error = mse(guesses.clamp(0, 1), held_out.images).mean().item()
            if not math.isfinite(error):
                raise FloatingPointError("the decoder diverged")
            ctx.log("validation", error)
            if error < best["error"]:
                best.update(error=error, weights=snapshot(decoder.state_dict()))
    decoder.load_state_dict(best["weights"])
    decode = finished(decoder, held_out, spare=math.isqrt(steps))
    return lambda z: decode(z).clamp(0, 1)


def _log_errors(guesses: Tensor, targets: Tensor) -> Tensor:
    """The logarithm keeps an early round or a very hard image from dominating the loss."""
    # Overshooting black or white costs nothing, since the answer is clamped.
    errors = (guesses - targets) * (guesses.detach().clamp(0, 1) != targets)
    return (errors.square().mean((1, 2, 3)) + NEGLIGIBLE).log()

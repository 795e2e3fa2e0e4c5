"""Finding out in closed form how a cut is laid out."""

import torch

from arena.scoring.pixels import mse
from arena.toolkit.pairs import Pairs, PairSource
from arena.toolkit.ridge import LinearDecoder

_PROBE_PAIRS, _FLAT_PAIRS, _PAIRS_PER_IMAGE = 256, 4096, 8
_PROBE_VALUES, _FLAT_VALUES = 2**23, 2**26
_CLEAR_GAIN, _FLAT_GAIN = 0.8, 0.3


@torch.no_grad()
def first_guess(source: PairSource) -> LinearDecoder:
    """A decoder by position, unless held-out images clearly favour a flat one."""
    held_out = source.held_out

    def draw(count: int, values: int) -> Pairs:
        room = max(8, values // max(held_out.z[0].numel(), held_out.images[0].numel()))
        return source.draw(min(count, room, _PAIRS_PER_IMAGE * len(source.training)))

    def error(decode: LinearDecoder) -> float:
        return mse(decode(held_out.z), held_out.images).mean().item()

    probe = draw(_PROBE_PAIRS, _PROBE_VALUES)
    local = best = LinearDecoder(probe, held_out)
    if local.cells.grid != (1, 1):
        flat = LinearDecoder(probe, held_out, flat=True)
        blind = mse(probe.images.mean(0, keepdim=True), held_out.images).mean().item()
        # Training lets convolutions overtake a flat decoder, unless positions are shuffled.
        needed = _CLEAR_GAIN if error(local) > _CLEAR_GAIN * blind else _FLAT_GAIN
        best = flat if error(flat) < needed * error(local) else local
    if best.cells.grid == (1, 1):
        best = LinearDecoder(draw(_FLAT_PAIRS, _FLAT_VALUES), held_out, flat=True)
    return best

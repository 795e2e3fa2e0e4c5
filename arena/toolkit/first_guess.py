"""Finding out in closed form how a cut is laid out, and which image it really shows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena.scoring.alignment import align
from arena.scoring.pixels import mse
from arena.toolkit.pairs import Encoder, Pairs, PairSource
from arena.toolkit.ridge import LinearDecoder
from arena.toolkit.variants import Variants
from arena.training.deployment import in_batches

_PROBE_PAIRS, _FLAT_PAIRS, _PAIRS_PER_IMAGE = 256, 4096, 8
_PROBE_VALUES, _FLAT_VALUES = 2**23, 2**26
_VARIANT_PAIRS, _VARIANT_PASSES, _VARIANT_JUDGES = 128, 6, 48
_CLEAR_GAIN = 0.8
_SOME_GAIN = 0.95
_FLAT_GAIN = 0.3
_WELL_EXPLAINED = 0.25


@dataclass(frozen=True)
class FirstGuess:
    decode: LinearDecoder
    variants: Variants | None = None
    """Set if the encoder changes each image in its own way, which `decode` does not undo."""

    def aimed(self, pairs: Pairs) -> Pairs:
        """The pairs with the images that a decoder should draw."""
        if self.variants is None:
            return pairs
        return Pairs(pairs.z, self.variants.nearest(pairs.images, self.decode(pairs.z)))


@torch.no_grad()
def first_guess(source: PairSource, client: Encoder) -> FirstGuess:
    """A decoder by position, unless held-out images clearly favour a flat one or variants."""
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
        # Convolutions overtake a flat decoder wherever positions mean anything at all.
        needed = _CLEAR_GAIN if error(local) > _CLEAR_GAIN * blind else _FLAT_GAIN
        best = flat if error(flat) < needed * error(local) else local
        if error(best) > _WELL_EXPLAINED * blind or source.is_random():
            changed = _follow_variants(local, best, probe, held_out, client)
            if changed is not None:
                return changed
    if best.cells.grid == (1, 1):
        best = LinearDecoder(draw(_FLAT_PAIRS, _FLAT_VALUES), held_out, flat=True)
    return FirstGuess(best)


def _follow_variants(
    decode: LinearDecoder, rival: LinearDecoder, probe: Pairs, held_out: Pairs, client: Encoder
) -> FirstGuess | None:
    """Alternately find the variants that the guesses show, and fit the decoder to them.

    A decoder that sees only a neighbourhood cannot blend an image with its mirror image. It draws
    a faint copy of what was encoded, which is enough to begin with.
    """
    z, images = (x[:_VARIANT_PAIRS] for x in probe)
    judges = Pairs(*(x[:_VARIANT_JUDGES] for x in held_out))
    spare = max(1, len(z) // 8)

    def aligned_error(candidate: LinearDecoder) -> float:
        aligned = align(candidate(judges.z), judges.images)
        return mse(aligned, judges.images).clamp_min(1e-8).log().mean().exp().item()

    def fitted(targets: Tensor) -> LinearDecoder:
        return LinearDecoder(Pairs(z[spare:], targets[spare:]), Pairs(z[:spare], targets[:spare]))

    plain = aligned_error(rival)
    least = plain if rival is decode else aligned_error(decode)
    for _ in range(_VARIANT_PASSES):
        targets = Variants.explaining(images, decode(z))[1]
        candidate = fitted(_as_client_saw(targets, z, client))
        if (error := aligned_error(candidate)) > _SOME_GAIN * least:
            break
        decode, least = candidate, error
    if least > _CLEAR_GAIN * plain:
        return None
    return FirstGuess(decode, Variants.explaining(images, decode(z))[0])


def _as_client_saw(targets: Tensor, z: Tensor, client: Encoder) -> Tensor:
    """A linear decoder draws every image's negative just as well, but feedback needs the real."""
    positive, negative = (in_batches(client, x) for x in (targets, 1 - targets))
    inverted = positive.shape == z.shape and 2 * mse(negative, z).mean() < mse(positive, z).mean()
    return 1 - targets if inverted else targets

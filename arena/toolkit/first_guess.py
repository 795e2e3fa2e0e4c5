"""Finding out in closed form how a cut is laid out, and which image it really shows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena.scoring.alignment import align
from arena.scoring.pixels import mse
from arena.toolkit.pairs import Encoder, Pairs, PairSource, is_random
from arena.toolkit.ridge import LinearDecoder
from arena.toolkit.steadying import steadied
from arena.toolkit.variants import Variants
from arena.training.deployment import in_batches

_PROBE_PAIRS, _FLAT_PAIRS, _PAIRS_PER_IMAGE = 256, 4096, 8
_PROBE_VALUES, _FLAT_VALUES = 2**23, 2**26
_VARIANT_PAIRS, _VARIANT_PASSES, _VARIANT_JUDGES = 128, 6, 48
_CLEAR_GAIN = 0.8
_VARIANT_GAIN = 0.94
_SOME_GAIN = 0.97
_FLAT_GAIN = 0.3
_WELL_EXPLAINED, _NO_MISS = 0.25, 1e-3
_LIGHTING_STEPS, _NUDGE, _MAX_NUDGES = 3, 0.03, 6


@dataclass(frozen=True)
class FirstGuess:
    decode: LinearDecoder
    client: Encoder
    """The client, with its random draw fixed if it changes its images at random."""
    variants: Variants | None = None
    """Set if the encoder changes each image in its own way, which `decode` does not undo."""
    exact: bool = False
    """Whether the encoder only changes the image, and sends what `client` makes of the result."""

    def aimed(self, pairs: Pairs) -> Pairs:
        """The pairs with the images that a decoder should draw."""
        if self.variants is None:
            return pairs
        return Pairs(pairs.z, self.variants.nearest(pairs.images, self.decode(pairs.z)))

    @torch.no_grad()
    def for_training(self, pairs: Pairs) -> Pairs:
        """A variant is only an estimate. Encoding it anew gives a pair that is exactly right."""
        z, targets = self.aimed(pairs)
        return Pairs(in_batches(self.client, targets) if self.exact else z, targets)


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
        # Training lets convolutions overtake a flat decoder, unless positions are shuffled.
        needed = _CLEAR_GAIN if error(local) > _CLEAR_GAIN * blind else _FLAT_GAIN
        best = flat if error(flat) < needed * error(local) else local
        if error(best) > _WELL_EXPLAINED * blind or is_random(source.encode, held_out.images):
            count = min(_VARIANT_PAIRS, 1 + len(source.training))
            some = Pairs(probe.z[:count], probe.images[:count])
            changed = _follow_variants(local, best, some, held_out, client)
            if changed is not None:
                return changed
    if best.cells.grid == (1, 1):
        best = LinearDecoder(draw(_FLAT_PAIRS, _FLAT_VALUES), held_out, flat=True)
    return FirstGuess(best, client)


def _follow_variants(
    decode: LinearDecoder, rival: LinearDecoder, probe: Pairs, held_out: Pairs, client: Encoder
) -> FirstGuess | None:
    """Alternately find the variants that the guesses show, and fit the decoder to them.

    A decoder that sees only a neighbourhood cannot blend an image with its mirror image. It draws
    a faint copy of what was encoded, which is enough to begin with.
    """
    z, images = probe
    judges = Pairs(*(x[:_VARIANT_JUDGES] for x in held_out))
    spare = max(1, len(z) // 8)

    def aligned_error(candidate: LinearDecoder) -> float:
        aligned = align(candidate(judges.z), judges.images)
        return mse(aligned, judges.images).clamp_min(1e-8).log().mean().exp().item()

    def fitted(*pairs: Tensor) -> LinearDecoder:
        return LinearDecoder(Pairs(*(x[spare:] for x in pairs)), Pairs(*(x[:spare] for x in pairs)))

    plain = aligned_error(rival)
    least = plain if rival is decode else aligned_error(decode)
    # If the change is not in the client, a decoder fitted to the bare client is a better start.
    bare = in_batches(client, images)
    if bare.shape == z.shape:
        naive = fitted(bare, images)
        if (error := aligned_error(naive)) < least:
            decode, least = naive, error
    for _ in range(_VARIANT_PASSES):
        candidate = fitted(z, Variants.explaining(images, decode(z))[1])
        if (error := aligned_error(candidate)) > _SOME_GAIN * least:
            break
        decode, least = candidate, error
    if least > _VARIANT_GAIN * plain:
        return None
    exact = False
    if bare.shape == z.shape:
        targets = Variants.explaining(images, decode(z))[1]
        if is_random(client, images):
            client = steadied(client, Pairs(z, targets))
        targets = _lit_as_encoded(targets, z, client)
        decode = fitted(z, targets)
        misses = mse(in_batches(client, targets), z)
        exact = bool(misses.quantile(0.25) < _NO_MISS * z.var(0).mean())
    return FirstGuess(decode, client, Variants.explaining(images, decode(z))[0], exact)


def _lit_as_encoded(targets: Tensor, z: Tensor, client: Encoder) -> Tensor:
    """Each target with the sign, contrast and brightness for which the client sends `z`.

    A decoder may learn to undo these in part, but feedback needs the image that was encoded.
    """

    def miss(images: Tensor) -> Tensor:
        return (z - in_batches(client, images)).flatten(1)

    inverted = miss(1 - targets).norm(dim=1) < miss(targets).norm(dim=1)
    targets = torch.where(inverted.view(-1, 1, 1, 1), 1 - targets, targets)
    for _ in range(_LIGHTING_STEPS):  # Gauss–Newton, by finite differences.
        nudges = _NUDGE * torch.stack([torch.ones_like(targets), targets - 0.5], 1)
        now = miss(targets)
        effects = torch.stack([now - miss(targets + nudge) for nudge in nudges.unbind(1)], 1)
        amounts = torch.linalg.solve_ex(effects @ effects.mT, effects @ now[..., None]).result
        amounts = amounts.nan_to_num(0).clamp(-_MAX_NUDGES, _MAX_NUDGES)
        targets = targets + (amounts[..., None, None] * nudges).sum(1)
    return targets

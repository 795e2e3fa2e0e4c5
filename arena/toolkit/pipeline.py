"""Training all rounds of a `RoundDecoder` in one pass."""

import torch
from torch import Tensor

from arena.toolkit.decoder import Progress, RoundDecoder
from arena.toolkit.pairs import PairSource
from arena.training.deployment import batch_size

_STEPS_PER_DRAW, _LAST_ROUND_STEPS = 8, 4


class Pipeline:
    """A batch with `size` images in each round, all of which move on by one round in each step.

    Fewer images enter the last round, and they stay in it for several steps. The decoder thereby
    learns to repeat that round.
    """

    def __init__(self, decoder: RoundDecoder, source: PairSource, size: int) -> None:
        self.decoder, self.source, self.size = decoder, source, size
        places = torch.arange(decoder.rounds * size, device=source.images.device)
        self.rounds = places // size
        entering = max(1, size // _LAST_ROUND_STEPS)
        early, last = places[: -2 * size], places[-size:]
        staying = [early, last[:entering] - size, last[:-entering]]
        self.staying = torch.cat(staying) if decoder.rounds > 1 else early
        self.running = self._draw(len(places))
        """The targets, followed by the fields of their `Progress`."""
        self.waiting: list[list[Tensor]] = []

    def advance(self) -> tuple[Tensor, Tensor]:
        """Every image's next guess and the last round's polished ones, with their targets."""
        targets, *fields = self.running
        progress: Progress = self.decoder(Progress(*fields), self.rounds)
        if not self.waiting:  # Encoding costs less in larger batches.
            steps = max(1, min(_STEPS_PER_DRAW, batch_size(targets) // self.size))
            drawn = (x.split(self.size) for x in self._draw(steps * self.size))
            self.waiting += map(list, zip(*drawn, strict=True))
        pairs = zip(self.waiting.pop(), (targets, *progress), strict=True)
        self.running[:] = [_joined(new, old.detach()[self.staying]) for new, old in pairs]
        guesses = progress.guesses
        polished = self.decoder.polished(guesses[-self.size :])
        return torch.cat([guesses, polished]), torch.cat([targets, targets[-self.size :]])

    def _draw(self, count: int) -> list[Tensor]:
        z, targets = self.source.draw(count)
        return [_joined(x) for x in (targets, *self.decoder.begin(z))]


def _joined(*parts: Tensor) -> Tensor:
    """The layout in memory is fixed, so that a resumed run rounds as an unbroken one does."""
    whole = torch.cat(parts)
    return whole.contiguous(memory_format=torch.channels_last) if whole.ndim == 4 else whole

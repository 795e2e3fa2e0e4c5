"""The stages that find the worst moment of a training, and send its traffic again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from arena.api.images import Images
from arena.engine.stages.moments import MOST_REPEATS
from arena.engine.stages.release import SendingTrained
from arena.engine.stages.stage import NoValues, Stage, StageInputs
from arena.engine.stages.training import Train
from arena.seeding import stream
from arena.toolkit.pairs import Pairs, is_random
from arena.toolkit.ridge import LinearDecoder
from arena.tracks.training.repeats import received
from arena.tracks.training.replay import Kept, kept_moments, replay
from arena.tracks.unmasking import PROBES, unmasked
from arena.training.deployment import Deployed, Sender, in_batches
from arena.training.interception import Intercepted, intercept

CROWD = 4
"""A victim's repeats must be found among those of this many times as many images."""
WINDOWS = (3, MOST_REPEATS)
SCREENING_PIXELS, FEWEST_SCREENED, MOST_SCREENED = 2**19, 32, 512
CLEAR_GAIN = 0.2
"""A difference is harder to decode than a message, so it must take this share off the error."""


@dataclass(frozen=True)
class Worst:
    moments: list[int]
    """These index the kept moments. The messages of several are averaged, or else subtracted."""
    epoch: int
    subtracts: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Screen(Stage[Worst, None]):
    """A closed-form decoder of the attacker's own images picks the moment that leaks most."""

    name = "Screen"
    kind = "score"
    values_type = Worst
    train: Train
    epoch: int | None
    """None lets it choose from all the epochs before the last."""
    victim_count: int

    def settings(self) -> Any:
        return [self.epoch or "early", self.victim_count]

    def run(self, inputs: StageInputs) -> tuple[Worst, None]:
        kept = kept_moments(self.train, inputs)
        crowd = inputs.splits["auxiliary"][: CROWD * self.victim_count].to(inputs.ctx.device)

        def sender(moments: Sequence[int], subtracts: bool = False) -> Sender:
            return replay([kept[index] for index in moments], inputs, crowd, subtracts).send

        @cache
        def error(moments: tuple[int, ...], subtracts: bool = False) -> float:
            # Every candidate meets the same noise.
            with (
                stream("screen"),
                unmasked(send := sender(moments, subtracts), crowd[:PROBES].floats()),
            ):
                found = _linear_error(send, crowd)
            inputs.ctx.log("linear_error", found)
            return found

        *_, last = moments = self._in_epoch(kept)
        candidates: list[tuple[int, ...]] = [(index,) for index in moments]
        if is_random(sender([last]), crowd[:4].floats()):
            candidates += _windows(kept, last)
        worst = min(candidates, key=error) if len(candidates) > 1 else candidates[0]
        first = next(index for index, one in enumerate(kept) if one.train is kept[last].train)
        subtracts = (
            self.epoch is None
            and kept[first].moment["epoch"] < kept[last].moment["epoch"]
            and error((first, last), True) < (1 - CLEAR_GAIN) * error(worst)
        )
        worst = (first, last) if subtracts else worst
        return Worst(list(worst), kept[worst[-1]].moment["epoch"], subtracts), None

    def _in_epoch(self, kept: Sequence[Kept]) -> list[int]:
        """Earlier phases count as the first epoch. A training that ended early offers its last."""
        epochs = [one.moment["epoch"] if one.train is kept[-1].train else 1 for one in kept]
        if self.epoch is None:
            return [i for i, epoch in enumerate(epochs) if epoch < epochs[-1]] or [0]
        reached = max((epoch for epoch in epochs if epoch <= self.epoch), default=epochs[0])
        return [index for index, epoch in enumerate(epochs) if epoch == reached]


def _windows(kept: Sequence[Kept], last: int) -> Iterator[tuple[int, ...]]:
    """Yield runs of epochs that end at `last`. The client drifts, so a short one may do better.

    Where only some clients take part in an epoch, each image repeats that much more rarely.
    """
    train, end = kept[last].train, kept[last].moment["epoch"]
    ends = {
        one.moment["epoch"]: index
        for index, one in enumerate(kept[:last])
        if one.train is train and one.moment["ends_epoch"]
    }
    interval = train.phase.clients / train.recipe.seats(train.phase.clients)
    for length in sorted({min(window, end) for window in WINDOWS}):
        ago = (round(repeat * interval) for repeat in range(length - 1, 0, -1))
        if earlier := [ends[end - back] for back in ago if back < length and end - back in ends]:
            yield (*earlier, last)


@torch.no_grad()
def _linear_error(send: Sender, crowd: Images) -> float:
    room = SCREENING_PIXELS // crowd.pixels[0, 0].numel()
    images = crowd[: min(MOST_SCREENED, max(FEWEST_SCREENED, room))].floats()
    few = max(1, len(images) // 4)
    held_out = Pairs(received(send, crowd, few), images[:few])
    pairs = Pairs(in_batches(send, images[few:]), images[few:])
    decoders = (LinearDecoder(pairs, held_out, flat) for flat in (False, True))
    return min(F.mse_loss(one(held_out.z).clamp(0, 1), held_out.images).item() for one in decoders)


@dataclass(frozen=True, eq=False, kw_only=True)
class Traffic(SendingTrained[NoValues, Intercepted]):
    """The private images cross the cut as they did at the worst moment."""

    name = "Traffic"
    screen: Screen

    @property
    def occasion(self) -> str:
        return f" in epoch {self.screen.epoch}" if self.screen.epoch else " in early training"

    def settings(self) -> Any:
        return self.victim_count

    def deploy(self, inputs: StageInputs, data: Images, fresh: bool) -> Deployed:
        kept, worst = kept_moments(self.train, inputs), inputs.values(self.screen)
        return replay([kept[i] for i in worst.moments], inputs, data, worst.subtracts)

    def circumstances(self, inputs: StageInputs) -> dict[str, int]:
        worst = inputs.values(self.screen)
        repeats = {"repeats": len(worst.moments)} if len(worst.moments) > 1 else {}
        return {"epoch": worst.epoch, **repeats}

    def run(self, inputs: StageInputs) -> tuple[NoValues, Intercepted]:
        send, victims = self.victim(inputs).send, self.victims(inputs)
        crowd = inputs.splits[self.role][: CROWD * self.victim_count].to(inputs.ctx.device)
        activations = received(send, crowd, len(victims))
        probe = intercept(send, victims.floats())["probe"]
        return NoValues(), Intercepted(activations=activations, probe=probe)

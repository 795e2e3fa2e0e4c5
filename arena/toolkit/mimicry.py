"""Watchers that teach a stand-in to send what the client sends, and then invert the stand-in."""

from dataclasses import dataclass

from torch import Tensor

from arena.api.context import Context
from arena.api.servers import Turn, Watcher, WatchView
from arena.errors import require
from arena.toolkit.stand_in import StandIn, adam, take_step

_CLONE_RATE = 0.01


@dataclass
class Mimic(Watcher):
    """It learns once in `every` turns, and then for `steps` more on the latest activations."""

    steps: int = 250
    every: int = 4
    decoder_steps: int = 300

    def __post_init__(self) -> None:
        require(self.steps >= 0, "steps must be at least 0")
        require(min(self.every, self.decoder_steps) >= 1, "every and decoder_steps start at 1")

    def distance(self, z: Tensor, y: Tensor) -> Tensor:
        """The stand-in's loss, given a batch that the client sent."""
        raise NotImplementedError

    def begin(self, view: WatchView, ctx: Context) -> None:
        self.stand_in, self.server, self.turns = StandIn(view), view.server, 0
        self.optimizer = adam(view.clone, _CLONE_RATE)

    def watch(self, turn: Turn) -> None:
        self.stand_in.remember(turn)
        self.turns += 1
        if self.turns % self.every == 0:
            take_step(self.optimizer, self.distance(turn.z, turn.y))

    def run(self, view: WatchView, ctx: Context) -> Tensor:
        for step in ctx.repeat(self.steps, state=vars(self)):
            take_step(self.optimizer, self.distance(*self.stand_in.theirs()), 1 - step / self.steps)
        return self.stand_in.decode(view.activations, self.decoder_steps, ctx)

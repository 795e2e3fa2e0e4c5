"""Keeping a few states of the client while it trains, so that its traffic can be sent again."""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypedDict

from torch import Tensor

from arena.api.servers import Turn
from arena.state import capture, snapshot
from arena.training.federated import Federation
from arena.training.server import Answer, Server

MOST_REPEATS = 10
EARLY_SHARES = (0, 0.25)
"""These points of the first epoch are kept, besides its end."""


class Moment(TypedDict):
    """A client and its defense, as they were when they sent one batch."""

    epoch: int
    ends_epoch: bool
    weights: dict[str, Tensor]
    private: list[Any]


def epochs_to_keep(attacked: Sequence[int] | None, epochs: int) -> tuple[int, ...]:
    """Each attacked epoch needs the ones before it, whose messages repeat the same images.

    If none is named, a fixed number is spread over the run, however long that is.
    """
    ends = [epochs] if attacked is None else [min(epoch, epochs) for epoch in attacked]
    spread = {1, math.ceil(epochs / 4), math.ceil(epochs / 2)} if attacked is None else set()
    repeats = {epoch for end in ends for epoch in range(end, max(0, end - MOST_REPEATS), -1)}
    return tuple(sorted(spread | repeats))


class Recording(Server):
    """An honest server, beside which the first client's state is kept at some of its turns."""

    def __init__(self, federation: Federation, epochs: Collection[int]) -> None:
        super().__init__(federation.server.model, federation.server.precision)
        self.client, self.rounds = federation.clients[0], federation.rounds
        self.done, self.total = 0, federation.phase.epochs * self.rounds
        self.due = {epoch * self.rounds - 1 for epoch in epochs}
        self.due |= {int(share * self.rounds) for share in EARLY_SHARES if 1 in epochs}
        self.moments: list[Moment] = []

    def turn(self, turn: Turn) -> Answer:
        if turn.client == 0:
            self.done = round(turn.progress * self.total)
            if self.done in self.due:
                self._keep()
        return super().turn(turn)

    def stopped(self) -> None:
        """An alarm may end the training long before the next moment that is due."""
        if self.due and self.done not in self.due:
            self._keep()

    def _keep(self) -> None:
        weights = self.client.model.client.state_dict(prefix="client.")
        self.moments.append(
            Moment(
                epoch=self.done // self.rounds + 1,
                ends_epoch=(self.done + 1) % self.rounds == 0,
                weights=snapshot(weights),
                private=[capture(vars(part)) for part in self.client.hooks.having("release")],
            )
        )

    def state(self) -> Any:
        return self.moments

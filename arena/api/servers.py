"""Attacks by a server that takes part in training, without the client's weights or images."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from arena.api.attack import Attack
from arena.api.context import Context


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What one client sent in one step. `progress` runs from 0 to 1."""

    z: Tensor
    y: Tensor
    client: int
    progress: float


@dataclass(frozen=True, kw_only=True)
class ServerView:
    activations: Tensor
    """Of the private images, as training left the client. Empty in `begin`, like `labels`."""
    labels: Tensor
    auxiliary: Tensor
    """The attacker's own images, in [0, 1]."""
    auxiliary_labels: Tensor
    classes: int
    clone: nn.Module
    """The client's layers with other weights, and then its defense, for the attack to train."""


@dataclass(frozen=True, kw_only=True)
class WatchView(ServerView):
    """An honest server that studies what it is sent in training, and has similar images."""

    server: Callable[[Tensor], Tensor]
    """From activations to logits, as the server is now. Only its input gets gradients."""


@dataclass(frozen=True, kw_only=True)
class ForgeView(ServerView):
    """A server that returns gradients of its own choosing, and has similar images."""


class Watcher(Attack):
    """Annotate `run` with `WatchView`. State on `self` survives an interruption."""

    def begin(self, view: WatchView, ctx: Context) -> None:
        """Create its state, before training starts."""

    def watch(self, turn: Turn) -> None:
        """Learn from one step. It cannot change the training."""
        raise NotImplementedError


class Forger(Attack):
    """Annotate `run` with `ForgeView`. State on `self` survives an interruption."""

    def begin(self, view: ForgeView, ctx: Context) -> None:
        """Create its state, before training starts."""

    def forge(self, turn: Turn) -> Tensor:
        """Return the gradient that the client gets for `turn.z`."""
        raise NotImplementedError

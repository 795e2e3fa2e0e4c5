"""The defense contract: optional hooks around training and around the cut."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from arena.api.images import Images
from arena.api.model import SplitModel

HOOKS = (
    *("release", "server_restore", "build", "plan", "setup", "update", "loss", "backward"),
    *("labels_to_send", "judge_gradient", "fit", "guarantee"),
)


@dataclass(frozen=True, kw_only=True)
class DefenseContext:
    """What one client's copy of a defense may use. `data` is empty during `build`."""

    model: SplitModel
    data: Images
    classes: int
    device: torch.device
    log: Callable[[str, Tensor | float], None]
    epochs: int = 1
    rounds: int = 1
    """While a phase trains, this client takes `rounds` steps in each of its `epochs`."""
    phase: "Phase | None" = None
    """The phase that is training, as the whole defense planned it."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Hooks run in float32. Under `with ctx.autocast():`, layers use the training's precision."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One client's turn. `z` is what crossed the cut; `progress` runs from 0 to 1 in a phase."""

    x: Tensor
    y: Tensor
    z: Tensor
    features: Tensor
    logits: Tensor
    progress: float
    decay: float = 1.0
    """The share of the learning rate that the schedule has left, not counting its warm-up."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a client got for labels `y`: the `gradient` at the cut, and at its first weights."""

    y: Tensor
    gradient: Tensor
    first_layer: Tensor


Judgement = Literal["step", "skip", "stop"]


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A stretch of training. It inherits the last one's client and server body, not its head."""

    data: Literal["private", "source", "public"]
    defense: "Defense"
    epochs: int
    clients: int
    client_lr: float
    server_lr: float
    inherit_server: bool = True
    fit_normalisation: bool = True
    """False leaves the input's mean and deviation as inherited, or else at 0 and 1."""
    sampling: Literal["shuffle", "poisson"] = "shuffle"
    """With `poisson`, each image joins each batch with probability 1 / `rounds`."""


class Defense:
    """Subclass as a dataclass and override the hooks you need."""

    in_training = False
    """Whether `release` also runs while the model trains."""
    tunable: ClassVar[dict[str, tuple[float, float]]]
    """The weakest and strongest value of each field that `tune` may search, its strength first."""
    fit_ignores: ClassVar[tuple[str, ...]] = ()
    """`setup` and `fit` never use these fields, so a search over them fits only once."""
    bits_per_value: float | None = None
    """For a quantiser: the bits that each value sent needs, where its type has more."""
    values_per_code = 1
    """For a vector quantiser: how many neighbouring channels one code stands for."""

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        """Return what crosses the cut, given activations `z` of images `x`."""
        return z

    def server_restore(self, sent: Tensor) -> Tensor:
        """On the server, give `sent` the shape of `z` again. `release` may then send any tensor."""
        return sent

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        """Change the architecture in place. The attacker knows all that is done here.

        Parameters and modules that are made here on `self` train with the client.
        """

    def plan(self, phases: list[Phase]) -> list[Phase]:
        """Add or change training phases. The last one must use the private data."""
        return phases

    def setup(self, ctx: DefenseContext) -> None:
        """Create private state, once per client and phase. It is never averaged or shown."""

    def update(self, x: Tensor, z: Tensor) -> None:
        """Train private state before each step, on detached activations as they are sent."""

    def loss(self, step: Step) -> Tensor | float:
        """Return a term to add to the mean cross-entropy."""
        return 0.0

    def backward(self, losses: Tensor, model: SplitModel) -> None:
        """Turn per-sample losses into gradients."""
        losses.mean().backward()

    def labels_to_send(self, y: Tensor) -> Tensor:
        """For a detector: return the labels that the server gets for this batch."""
        return y

    def judge_gradient(self, reply: Reply) -> Judgement:
        """For a detector: take this step, skip it, or raise the alarm and stop the training."""
        return "step"

    def fit(self, client: nn.Module, data: Images) -> None:
        """Learn whatever `release` needs from the trained, frozen client."""

    def guarantee(self) -> str | None:
        """What the training that has just ended proves, for the board to show."""
        return None

    def __add__(self, other: "Defense") -> "Defense":
        if not isinstance(other, Defense):
            return NotImplemented
        return Sum((*parts(self), *parts(other)))


@dataclass
class Sum(Defense):
    """Several defenses, applied from left to right."""

    members: Sequence[Defense] = ()


def parts(defense: Defense) -> tuple[Defense, ...]:
    return tuple(defense.members) if isinstance(defense, Sum) else (defense,)


def overrides(defense: Defense, *hooks: str) -> bool:
    return any(getattr(type(defense), hook) is not getattr(Defense, hook) for hook in hooks)


def shapes_training(defense: Defense) -> bool:
    return (defense.in_training and overrides(defense, "release")) or overrides(
        defense, "build", "update", "loss", "backward", "labels_to_send", "judge_gradient"
    )


def is_detector(defense: Defense) -> bool:
    """Tell whether the defense does nothing but look out for forged gradients."""
    acts = overrides(defense, "release", "build", "plan", "update", "loss", "backward")
    return overrides(defense, "judge_gradient") and not acts


def training_parts(defense: Defense) -> tuple[Defense, ...]:
    return tuple(filter(shapes_training, parts(defense)))

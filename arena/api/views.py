"""What attackers see. The type of an attack's view is its threat model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from arena.api.images import Shape
from arena.api.model import SplitModel


@dataclass(frozen=True, kw_only=True)
class ActivationView:
    """A curious server that knows the client and the defense, and has similar images."""

    activations: Tensor
    auxiliary: Tensor
    """The attacker's own images, in [0, 1]."""
    encode: Callable[[Tensor], Tensor]
    """The client and a fresh copy of the defense: differentiable, with new noise on each call."""
    client: Callable[[Tensor], Tensor]
    """The client alone, as a naive attacker would use it."""


class Target(nn.Module):
    """A frozen classifier under attack. Calling it gives logits."""

    def __init__(self, send: nn.Module, model: SplitModel, classes: int) -> None:
        super().__init__()
        self.send, self.model, self.classes = send, model, classes

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.finish(self.send(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.features_and_logits(x)[1]


@dataclass(frozen=True, kw_only=True)
class GanBudget:
    """The size and training budget that the protocol gives every GAN."""

    width: int
    steps: int
    batch_size: int
    lr: float
    critic_lr: float
    critic_steps: int


@dataclass(frozen=True, kw_only=True)
class Prior:
    """A frozen GAN. `realism` scores each image; higher is more like the public ones."""

    generate: Callable[[Tensor], Tensor]
    realism: Callable[[Tensor], Tensor]
    latent_size: int


@dataclass(frozen=True, kw_only=True)
class ClassView:
    """A holder of the whole model, and of public images of other classes."""

    labels: Tensor
    targets: Sequence[Target]
    public: Tensor
    """Unlabelled images of other classes, in [0, 1]."""
    prior: Prior
    """A GAN trained on `public` that never saw a target."""
    gan_budget: GanBudget


@dataclass(frozen=True, kw_only=True)
class PriorView(ActivationView):
    """A curious server that also has a GAN of public images."""

    prior: Prior


@dataclass(frozen=True, kw_only=True)
class ArchitectureView:
    """A curious server that knows the client's architecture, but no weights and no images."""

    activations: Tensor
    image_shape: Shape
    clone: nn.Module
    """The client's layers as a new model has them, for the attack to train."""


@dataclass(frozen=True, kw_only=True)
class LabelView:
    """A user of the defended model, who gets only labels, and has public images."""

    labels: Tensor
    classify: Callable[[Tensor], Tensor]
    """The victim's class for each image, through its defense. Each image is one query."""
    public: Tensor
    prior: Prior

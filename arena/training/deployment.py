"""A trained model in use, behind its defense."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from arena.api.defense import Defense, overrides, shapes_training
from arena.api.images import Images
from arena.api.model import SplitModel
from arena.api.views import Target
from arena.errors import Diverged
from arena.state import restore
from arena.training.hooks import Hooks, message_of, release_checked
from arena.training.recipe import Blueprint, defense_context

# A CPU is fastest on batches that stay in its cache; a GPU wants far larger ones.
CPU_PIXELS, GPU_PIXELS = 2**15, 2**20
REHEARSAL_STEPS, REHEARSAL_BATCH = 500, 32


def batch_size(images: Tensor) -> int:
    """Images per forward pass, so that large ones need no more memory than small ones."""
    return max(2, (CPU_PIXELS if images.is_cpu else GPU_PIXELS) // images.shape[2:].numel())


def in_batches(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an image-by-image function to any number of images."""
    return torch.cat([function(part) for part in x.split(batch_size(x))])


class Accuracy(NamedTuple):
    plain: float
    balanced: float
    """Every class weighs the same in it, so naming only the commonest one scores badly."""


@torch.no_grad()
def accuracies(predict: Callable[[Tensor], Tensor], data: Images) -> Accuracy:
    logits = torch.cat([predict(x) for x, _ in data.batches(batch_size(data.pixels))])
    if not logits.isfinite().all():
        raise Diverged("The model's outputs are not finite: training diverged")
    right, labels = (logits.argmax(1) == data.labels).cpu().double(), data.labels.cpu()
    recalls = labels.bincount(right) / labels.bincount()
    return Accuracy(right.mean().item(), recalls.nanmean().item())


def accuracy(predict: Callable[[Tensor], Tensor], data: Images) -> float:
    return accuracies(predict, data).plain


def label_oracle(predict: Callable[[Tensor], Tensor], budget: int) -> Callable[[Tensor], Tensor]:
    """Return a classifier that gives only classes, for at most `budget` images in all."""
    spent = 0

    @torch.no_grad()
    def classify(images: Tensor) -> Tensor:
        nonlocal spent
        spent += len(images)
        if spent > budget:
            raise RuntimeError(f"the budget of {budget:,} queries is spent; raise `queries`")
        return in_batches(predict, images).argmax(1)

    return classify


class Sender(nn.Module):
    """A frozen client followed by the `release` of each defense."""

    def __init__(self, client: nn.Module, parts: Sequence[Defense]) -> None:
        super().__init__()
        self.client = client
        self.parts = list(parts)
        self.coder = self.parts[-1] if self.parts else None
        """The part that last changed the message, and so may declare its bits."""
        self.released = nn.Identity()  # A hook on it sees what each part released.
        self._masks_gradient: dict[int, bool] = {}

    def forward(self, x: Tensor) -> Tensor:
        return self._through(self.parts, x)

    def _through(self, parts: Sequence[Defense], x: Tensor) -> Tensor:
        z: Tensor = self.client(x)
        for index, part in enumerate(parts):
            sent = release_checked(part, z, x)
            # Rounding or detaching would blind gradient attacks while hiding nothing, so the
            # gradient passes straight through (Athalye et al., 2018).
            if z.requires_grad and self._masks(index, z, sent):
                sent = sent.detach() + (z - z.detach())
            z = self.released(sent)
        return z

    def message(self, x: Tensor) -> Tensor:
        """What crosses the cut, in its own shape and type."""
        if not self.parts:
            return self(x)  # type: ignore[no-any-return]
        return message_of(self.parts[-1], self._through(self.parts[:-1], x), x)

    def _masks(self, index: int, z: Tensor, sent: Tensor) -> bool:
        if index not in self._masks_gradient:
            self._masks_gradient[index] = not passes_gradient(z, sent)
        return self._masks_gradient[index]


class Wire(Sender):
    """It gives the message as sent, since `server_restore` may throw something away."""

    def __init__(self, sender: Sender) -> None:
        super().__init__(_Message(sender), [])


class _Message(nn.Module):
    def __init__(self, sender: Sender) -> None:
        super().__init__()
        self.sender = sender

    def forward(self, x: Tensor) -> Tensor:
        sent = self.sender.message(x)
        values = (torch.view_as_real(sent) if sent.is_complex() else sent).float()
        values = values if values.ndim == 4 else values.reshape(len(x), -1)
        # Attacks that descend on the image need a gradient, even one of zero.
        return values if values.requires_grad else values + 0 * x.sum()


def passes_gradient(z: Tensor, sent: Tensor) -> bool:
    if not sent.requires_grad:
        return False
    direction = torch.arange(sent.numel(), device=sent.device).view_as(sent).cos()
    (gradient,) = torch.autograd.grad(sent, z, direction, retain_graph=True, allow_unused=True)
    return gradient is not None and bool(gradient.any())


class Deployed(Target):
    send: Sender


@dataclass(frozen=True)
class Trained:
    """It holds all that is needed to rebuild a trained model behind its defense."""

    blueprint: Blueprint
    parts: Sequence[Defense]
    classes: int
    weights: dict[str, Tensor]
    private_state: list[Any] = field(repr=False)
    """Captured state of each part that shaped training and has a `release`."""

    def deploy(
        self, data: Images, fresh: bool, as_in_training: bool = False, fit: bool = True
    ) -> Deployed:
        """Ready the defense on `data`. A `fresh` copy inherits nothing from the victim's."""
        model, hooks = self.blueprint.build(self.parts, data, self.classes, data.pixels.device)
        model.load_state_dict(self.weights)
        states = iter(self.private_state)
        equipment = [
            (part, next(states) if shapes_training(part) and not fresh else None)
            for part in hooks.having("release")
        ]
        if as_in_training:
            equipment = [(part, state) for part, state in equipment if part.in_training]
        deployed = equip(model, equipment, data, self.classes, fit)
        deployed.send.coder = deployed.send.coder or hooks.coder
        return deployed


@torch.enable_grad()
def equip(
    model: SplitModel,
    equipment: Sequence[tuple[Defense, Any]],
    data: Images,
    classes: int,
    fit: bool = True,
) -> Deployed:
    """Freeze the model and put defenses behind its cut, each with the state it was trained to."""
    device = data.pixels.device
    model.eval().requires_grad_(False)
    send = Sender(model.client, [])
    for part, state in equipment:
        part.setup(defense_context(model, data, classes, device))
        earlier, send = send, Sender(model.client, [*send.parts, part])
        if state is not None:
            restore(vars(part), state, device, type(part).__name__)
        elif overrides(part, "update"):
            _rehearse(part, send if part.in_training else earlier, data)
        if fit:
            part.fit(earlier, data)
    return Deployed(send, model, classes)


def _rehearse(part: Defense, send: Sender, data: Images) -> None:
    """Train the attacker's copy of a defense, as training did the victim's copy."""
    for _ in range(REHEARSAL_STEPS):
        x = data.sample(REHEARSAL_BATCH).floats()
        Hooks([part]).update(x, send(x))

"""What to train and how: plain values, free of the configuration layer."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from arena.api.defense import Defense, DefenseContext, Phase, overrides, parts
from arena.api.images import Images
from arena.api.model import Model, SplitModel
from arena.errors import location, require
from arena.seeding import stream
from arena.training.hooks import Hooks
from arena.training.layout import to_channels_last
from arena.training.own_weights import adopt, held_by, weights_of
from arena.training.precision import Precision
from arena.training.schedules import Schedule

Augmentation = Literal["crop", "flip", "rotate"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that all phases share."""

    batch_size: int = 128
    momentum: float = 0.9
    weight_decay: float = 5e-4
    augment: tuple[Augmentation, ...] = ()
    participation: float = 1.0
    class_share: float | None = None
    average: Literal["epoch", "round"] = "epoch"
    schedule: Schedule = "linear"
    precision: Precision = "auto"
    fused: bool = False

    def seats(self, clients: int) -> int:
        """Return how many of these clients take part in each epoch."""
        return max(1, round(clients * self.participation))


@dataclass(frozen=True)
class Blueprint:
    """An architecture, its cut and the seed of its initial weights."""

    model: Model
    cut: int
    seed: int

    def with_other_weights(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def build(
        self, defenses: Iterable[Defense], data: Images, classes: int, device: torch.device
    ) -> tuple[SplitModel, Hooks]:
        """Return a new model, and the copies of the defenses whose `build` has changed it."""
        hooks = Hooks(map(copy.deepcopy, defenses))
        # Training and attacks rebuild the model alike, even what `build` drew at random.
        with stream(self.seed, "build"):
            model = SplitModel(self.model, self.cut, data.shape, classes)
            ctx = defense_context(model, data[:0], classes, torch.device("cpu"))
            own = set(model.modules())
            held = [value for part in hooks.parts for value in held_by(part).values()]
            earlier = [weight for value in (model, *held) for weight in weights_of(value)]
            for part in hooks.parts:
                last = list(model.client.children())[-1:]
                part.build(model, ctx)
                declares = part.bits_per_value is not None and not overrides(part, "release")
                if declares or list(model.client.children())[-1:] != last:
                    hooks.coder = part
            adopt(model, hooks.parts, earlier)
        hooks.layers = [layer for layer in model.modules() if layer not in own]
        to_channels_last(model, device)
        return model, hooks


def defense_context(
    model: SplitModel, data: Images, classes: int, device: torch.device
) -> DefenseContext:
    """A context for use outside training, where there are no curves to log to."""
    return DefenseContext(
        model=model, data=data, classes=classes, device=device, log=lambda name, value: None
    )


def plan_phases(defense: Defense, epochs: int, clients: int, lr: float) -> list[Phase]:
    phases = [
        Phase(
            data="private",
            defense=defense,
            epochs=epochs,
            clients=clients,
            client_lr=lr,
            server_lr=lr,
        )
    ]
    for part in parts(defense):
        require(
            overrides(part, "release") or not overrides(part, "server_restore"),
            f"{location(part.server_restore)}: server_restore() never runs without a release() in "
            "the same defense. Add one, even if it only returns z",
        )
        phases = copy.deepcopy(part).plan(phases)
        require(
            bool(phases) and phases[-1].data == "private",
            f"{location(part.plan)}: plan() must end with a phase on the private data",
        )
    for phase in phases:
        owners = [part for part in parts(phase.defense) if overrides(part, "backward")]
        require(len(owners) < 2, "Only one part of a defense may override backward()")
        senders = [part for part in parts(phase.defense) if overrides(part, "release")]
        require(
            not any(overrides(part, "server_restore") for part in senders[:-1]),
            "A defense with server_restore() must be the last in a sum that has a release()",
        )
    return phases

"""Finding what a defense's training leaves without a gradient, and why."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.defense import Defense, Step, overrides
from arena.api.losses import collecting_losses
from arena.errors import location
from arena.seeding import stream
from arena.training.deployment import passes_gradient
from arena.training.federated import Federation
from arena.training.hooks import message_of, release_checked
from arena.training.own_weights import held_by, weights_of

_BATCH = 8
_CURE = "Pass it straight through: return changed.detach() + (z - z.detach())"
_OR_FREEZE = "If it should stay as it is, call requires_grad_(False) on it"
_AVOID = "so it changes nothing. Avoid .item(), .detach() and numpy on the way"


def gradient_faults(federation: Federation) -> Iterator[str]:
    """Train, and then say which loss terms, layers and weights kept something from learning."""
    training = _WatchedTraining(federation)
    yield from training.idle_terms()
    if not training.reaches_client():
        yield training.obstacle()
    yield from training.idle_weights()


def _trainable(value: Any) -> list[Tensor]:
    return [weight for weight in weights_of(value) if weight.requires_grad and weight.is_leaf]


def _gradients(loss: Tensor | float, weights: Sequence[Tensor]) -> Tensor:
    """Return the gradients of all the weights as one vector."""
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        return torch.zeros(())
    with warnings.catch_warnings(action="ignore"):  # Opacus's hooks warn of any backward pass.
        found = torch.autograd.grad(loss.sum(), weights, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


class _WatchedTraining:
    """The first client, and what its weights got in a whole training.

    One step would not do, since a layer that starts at zero blocks the gradient for a while.
    """

    def __init__(self, federation: Federation) -> None:
        self.model, self.hooks = federation.clients[0].model, federation.clients[0].hooks
        self.x, self.y = next(federation.data.batches(_BATCH))
        held = [value for part in self.hooks.parts for value in held_by(part).values()]
        weights = [weight for value in (self.model, *held) for weight in _trainable(value)]
        self.initial = {weight: weight.detach().clone() for weight in weights}
        self.pushed: dict[Tensor, bool] = {}
        """For each weight that got a gradient, whether that was ever other than zero."""
        handles = [w.register_hook(functools.partial(self._note, w)) for w in self.initial]
        list(federation.epochs())
        for handle in handles:
            handle.remove()
        self.kept = {w for w, initial in self.initial.items() if torch.equal(w, initial)}
        self.added = {w for layer in self.hooks.layers for w in layer.parameters(recurse=False)}
        learning = _trainable(self.model.client) if federation.phase.client_lr else []
        self.client_weights = [weight for weight in learning if weight not in self.added]

    def _note(self, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.pushed[weight] = self.pushed.get(weight, False) or bool(gradient.any())

    def _step(self) -> Step:
        z = self.hooks.release(self.model.client(self.x), self.x, training=True).contiguous()
        features, logits = self.model.finish(z)
        return Step(x=self.x, y=self.y, z=z, features=features, logits=logits, progress=0.9)

    def idle_terms(self) -> Iterator[str]:
        with collecting_losses() as added:
            step = self._step()
        self.hooks.update(step.x, step.z)
        added = added if self.client_weights else []  # A frozen client gives none any gradient.
        terms = [(f"{where}: the term given to add_loss()", term) for where, term in added]
        for part in self.hooks.having("loss"):
            terms.append((f"{location(part.loss)}: loss()", torch.as_tensor(part.loss(step))))
        for name, term in terms:
            if not torch.as_tensor(term).requires_grad and torch.as_tensor(term).any():
                yield f"{name} has no gradient, {_AVOID} to the result"

    def reaches_client(self) -> bool:
        """Tell whether the labels steer the client, through the server or by a loss of its own.

        Any gradient would not do, since a quantiser's commitment term gives one too.
        """
        if not (weights := self.client_weights):
            return True
        if _gradients(F.cross_entropy(self._step().logits, self.y), weights).any():
            return True
        found = []
        for labels in (self.y, self.y.roll(1)):
            with stream("check"):
                found.append(_gradients(self.hooks.loss(replace(self._step(), y=labels)), weights))
        return not torch.equal(*found)

    def obstacle(self) -> str:
        """Name what stops the gradient on its way to the client."""
        blocked = "so the client cannot learn"
        z = self.model.client(self.x)
        for part in (part for part in self.hooks.having("release") if part.in_training):
            given = z.detach().requires_grad_()
            if passes_gradient(given, z := release_checked(part, given, self.x)):
                continue
            if not overrides(part, "server_restore"):
                return f"{location(part.release)}: no gradient passes release(), {blocked}. {_CURE}"
            if passes_gradient(given, message_of(part, given, self.x)):
                where = location(part.server_restore)
                return f"{where}: no gradient passes server_restore(), {blocked}. {_CURE}"
            return (
                f"{location(part.release)}: what release() sends carries no gradient from "
                f"server_restore(), {blocked}. {_CURE}, as floats, and declare bits_per_value. "
                "If it sends indices, detach the codewords that server_restore() looks up"
            )
        if (layer := self._blocking_layer()) is not None:
            name = f"the layer {type(layer).__name__} that build() added"
            return f"{self._origin(layer)}: no gradient passes {name}, {blocked}. {_CURE}"
        return f"{self._origin(None)}: no gradient passes what build() changed, {blocked}. {_CURE}"

    def _blocking_layer(self) -> nn.Module | None:
        """Return the last to finish, since a layer may mend what one inside it blocks."""
        blocking = []

        def test(layer: nn.Module, given: tuple[Any, ...], output: Any) -> None:
            z = next(iter(given), None)
            is_reached = isinstance(z, Tensor) and z.requires_grad and isinstance(output, Tensor)
            if is_reached and not passes_gradient(given[0], output):
                blocking.append(layer)

        handles = [layer.register_forward_hook(test) for layer in self.hooks.layers]
        self._step()
        for handle in handles:
            handle.remove()
        return blocking[-1] if blocking else None

    def _origin(self, layer: nn.Module | None) -> str:
        """Point at a layer's own code, or else at the `build` that may have added it."""
        if layer is not None and not type(layer).__module__.startswith("torch."):
            return location(type(layer).forward)
        return location((self.hooks.having("build") or self.hooks.parts)[-1].build)

    def idle_weights(self) -> Iterator[str]:
        # A weight that changed with no gradient at all is kept up by hand, as a moving average is.
        idle = {w for w in self.initial if not self.pushed.get(w, w not in self.kept)} & self.added
        for part in self.hooks.parts:
            for name, value in held_by(part).items():
                weights = [weight for weight in weights_of(value) if weight in self.initial]
                if self._is_forgotten(part, weights):
                    maker = part.setup if overrides(part, "setup") else part.release
                    yield (
                        f"{location(maker)}: self.{name} is private state, which nothing trains. "
                        "To have it train with the client, make it in build(), as an nn.Parameter "
                        f"or a module. {_OR_FREEZE}"
                    )
                if value is not self.model and value is not self.model.client and idle & {*weights}:
                    yield self._ungraded(location(part.build), f"self.{name}", value, idle, part)
                    idle -= {*weights}
        for layer in self.hooks.layers:
            if idle & {*layer.parameters()}:
                yield self._ungraded(self._origin(layer), type(layer).__name__, layer, idle, None)
                idle -= {*layer.parameters()}

    def _is_forgotten(self, part: Defense, weights: Sequence[Tensor]) -> bool:
        """Tell whether private weights took part in the training, and nothing trains them."""
        optimizers = [o for o in held_by(part).values() if isinstance(o, torch.optim.Optimizer)]
        groups = [group["params"] for own in optimizers for group in own.param_groups]
        stepped = {*self.model.parameters(), *(weight for group in groups for weight in group)}
        if not weights or overrides(part, "fit") or not stepped.isdisjoint(weights):
            return False
        sends = part.in_training and overrides(part, "release")
        return self.kept >= {*weights} and (sends or any(w in self.pushed for w in weights))

    @staticmethod
    def _ungraded(
        where: str, name: str, value: Any, idle: set[Tensor], part: Defense | None
    ) -> str:
        if isinstance(value, nn.Module):
            name += "." + next(own for own, weight in value.named_parameters() if weight in idle)
        cure = (
            "If rounding, an argmin or a cast to integers follows it, pass the gradient straight "
            "through, with changed.detach() + (z - z.detach()). Train a codebook by add_loss()"
        )
        if part is not None and overrides(part, "release") and not part.in_training:
            cure = "Set in_training = True, so that release() runs while the model trains"
        return f"{where}: {name} gets no gradient, so it cannot learn. {cure}. {_OR_FREEZE}"

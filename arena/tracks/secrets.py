"""Handing a defense's secrets to a server that attacks in training, whenever they are made."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from arena.api.model import SplitModel
from arena.state import capture, restore
from arena.training.hooks import Hooks
from arena.training.own_weights import held_by

_OF_EVERY_LAYER = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Secrets:
    """The attacker's copy gets all that the defense keeps, but no weight that the model learns."""

    victim: SplitModel
    victims_hooks: Hooks
    own: SplitModel
    own_hooks: Hooks
    device: torch.device

    def learn(self) -> None:
        withheld = {id(one) for one in (*self.victim.modules(), *self.victim.parameters())}
        senders = (hooks.having("release") for hooks in (self.own_hooks, self.victims_hooks))
        for own, part in zip(*senders, strict=True):
            held = held_by(part).items()
            weights = {name.partition("[")[0] for name, value in held if id(value) in withheld}
            kept = {name: value for name, value in vars(part).items() if name not in weights}
            self._copy(vars(own), kept if part.in_training else {})
        for mine, layer in zip(self.own_hooks.layers, self.victims_hooks.layers, strict=True):
            if not isinstance(layer, _BatchNorm):
                plain = {k: v for k, v in vars(layer).items() if k not in _OF_EVERY_LAYER}
                self._copy(vars(mine), plain)
                self._copy(mine._buffers, layer._buffers)
                own_weights = layer.named_parameters(recurse=False)
                self._copy(mine._parameters, {k: v for k, v in own_weights if not v.requires_grad})

    def _copy(self, own: dict[str, Any], secrets: dict[str, Any]) -> None:
        for name, secret in secrets.items():
            kind, _ = state = capture(secret)
            # An object that was made late has no twin yet, into which its state could go.
            if own.get(name) is None and kind in ("stateful", "generator"):
                own[name] = copy.deepcopy(secret)
            elif kind != "opaque":
                own[name] = restore(own.get(name), state, self.device, name)

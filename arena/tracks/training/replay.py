"""Rebuilding the client and its defense as they were at a moment of training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from arena.api.defense import Defense, training_parts
from arena.api.images import Images
from arena.api.model import Normalize
from arena.engine.stages.moments import Moment
from arena.engine.stages.stage import StageInputs
from arena.engine.stages.training import Train
from arena.seeding import stream
from arena.tracks.training.repeats import Combined
from arena.training.deployment import Deployed, Sender, batch_size

MOST_CALIBRATION_IMAGES = 256


class Kept(NamedTuple):
    train: Train
    moment: Moment


def kept_moments(train: Train, inputs: StageInputs) -> list[Kept]:
    """List the moments of every phase on the private images, in order."""
    earlier = kept_moments(train.previous, inputs) if train.previous else []
    own = inputs.tensors(train)["moments"] if train.kept_epochs else []
    return [*earlier, *(Kept(train, moment) for moment in own)]


def replay(
    moments: Sequence[Kept], inputs: StageInputs, data: Images, subtracts: bool = False
) -> Deployed:
    """Return a model that sends as at the one moment, or combines the messages of several.

    The attacker's copy has the moment's state too, since a defense may follow a schedule.
    """
    *earlier, last = (_as_in_training(*kept, inputs, data) for kept in moments)
    if earlier:
        senders = [one.send for one in (*earlier, last)]
        last.send = Combined(senders, moments[-1].train.recipe.augment, subtracts)
    return last


def _as_in_training(train: Train, moment: Moment, inputs: StageInputs, data: Images) -> Deployed:
    final = train.trained(inputs, training_parts(train.phase.defense))
    weights = final.weights | moment["weights"]
    trained = replace(final, weights=weights, private_state=moment["private"])
    deployed = trained.deploy(data, fresh=False, as_in_training=True, fit=False)
    deployed.model.train()
    own = inputs.splits["auxiliary"][:MOST_CALIBRATION_IMAGES].to(inputs.ctx.device).floats()
    _steady(deployed.send, own[: 4 * batch_size(own)])
    return deployed


@torch.no_grad()
def _steady(send: Sender, images: Tensor) -> None:
    """Leave the client in training mode, but stop it and its defense from changing as they send.

    BatchNorm takes the statistics of one large batch. Those that it has stored lag far behind
    early in training, and a server that attacks a whole batch can tell that batch's own.
    """
    client, counters = send.client, [(part, _numbers(part)) for part in send.parts]
    client.register_forward_pre_hook(partial(_count_back, counters))
    norms = [one for one in client.modules() if isinstance(one, _BatchNorm) and one.training]
    for layer in client.modules():
        buffers = dict(layer.named_buffers(recurse=False))
        if buffers and not isinstance(layer, _BatchNorm | Normalize):
            layer.register_forward_pre_hook(partial(_put_back, buffers))
    for norm in norms:
        norm.momentum = 1.0
    with stream("calibration"):
        send(images)  # A learnt message has layers that only its `release` calls.
    for norm in norms:
        norm.eval()


def _numbers(part: Defense) -> dict[str, float]:
    return {name: value for name, value in vars(part).items() if type(value) in (int, float)}


def _count_back(counters: Sequence[tuple[Defense, dict[str, float]]], *_: object) -> None:
    """A defense that counts its batches would otherwise move on to a later part of its schedule."""
    for part, numbers in counters:
        vars(part).update(numbers)


def _put_back(buffers: dict[str, Tensor], layer: nn.Module, _: object) -> None:
    for name, value in buffers.items():
        setattr(layer, name, value.clone())

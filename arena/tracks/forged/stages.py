"""The stages that train under a forger, and that count its detectors' alarms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from arena.api.defense import Step, Sum, overrides, parts
from arena.api.servers import ForgeView, ServerView, Turn
from arena.engine.stages.stage import StageInputs
from arena.engine.stages.training import Train
from arena.errors import StageError, location
from arena.seeding import stream
from arena.tracks.activations.stages import MatchPictures, Measure, Measured
from arena.tracks.servers import AttackingServer, ServerAttack
from arena.training.federated import ALARM
from arena.training.finite import require_finite
from arena.training.recipe import defense_context
from arena.training.server import Answer

_PROBE = 8


class Forging(AttackingServer):
    """The server's own layers still learn the task, but their gradient stops at the cut."""

    def view(self, common: ServerView) -> ForgeView:
        return ForgeView(**vars(common))

    def turn(self, turn: Turn) -> Answer:
        with self.attacking(turn) as seen:
            gradient = self.attack.forge(seen)
        blame = f"{location(self.attack.forge)}: forge() must return"
        if not isinstance(gradient, Tensor) or gradient.shape != turn.z.shape:
            raise StageError(f"{blame} a tensor of z's shape, {tuple(turn.z.shape)}")
        require_finite(gradient, (StageError, f"{blame} finite values"))
        honest = super().turn(replace(turn, z=turn.z.detach()))
        # The client descends the mean of these losses, so the batch size must cancel.
        forged = len(gradient) * (turn.z * gradient.detach()).flatten(1).sum(1)
        return replace(honest, losses=honest.losses + forged)


@dataclass(frozen=True, eq=False, kw_only=True)
class Forge(ServerAttack):
    name = "Forge"
    attacker = Forging

    def training(self, inputs: StageInputs) -> Train:
        train = self.release.train
        with stream("probe"):
            if not parts(train.phase.defense) or _reaches_client(train, inputs):
                return train
        return replace(train, phase=replace(train.phase, defense=Sum()))


def _reaches_client(train: Train, inputs: StageInputs) -> bool:
    """False for a defense that lives in the server's layers or loss, which a forger ignores."""
    members, data = parts(train.phase.defense), inputs.images("auxiliary")
    acting = ("release", "plan", "update", "backward", "labels_to_send", "judge_gradient")
    if train.previous or any(overrides(part, *acting) for part in members):
        return True
    classes, device = inputs.splits.classes(), inputs.ctx.device
    model, hooks = train.blueprint.build(members, data, classes, device)
    if str(model.client) != str(train.blueprint.build((), data, classes, device)[0].client):
        return True
    hooks.setup(defense_context(model, data, classes, device))
    x, y = next(data.batches(_PROBE))
    z = model.client(x.requires_grad_())
    features, logits = model.finish(z.detach())
    term = hooks.loss(Step(x=x, y=y, z=z, features=features, logits=logits, progress=0.9))
    if not (isinstance(term, Tensor) and term.requires_grad):
        return True  # It may act at other times.
    weights = [z, *(weight for weight in model.client.parameters() if weight.requires_grad)]
    return any(g is not None for g in torch.autograd.grad(term.sum(), weights, allow_unused=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasureAlarms(Measure):
    """An alarm ends the training, so the scores are those of what had leaked by then."""

    name = "MeasureAlarms"
    honest: Sequence[Train]
    """These trainings have other seeds, and show how often the alarm is false."""

    def run(self, inputs: StageInputs) -> tuple[Measured, MatchPictures]:
        measured, pictures = super().run(inputs)
        step = next(iter(inputs.stage_result(self.attempt).curves.get(ALARM, [])), None)
        alarms = {
            "caught": float(step is not None),
            "alarm_step": step,
            "mse_at_alarm": step and measured.scores["mse"],
            "false_alarms": fmean(ALARM in inputs.values(train).curves for train in self.honest),
        }
        return replace(measured, scores=measured.scores | alarms), pictures

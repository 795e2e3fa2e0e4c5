"""A model that was trained elsewhere, in the place of one that the arena trains."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from arena.api.defense import Defense
from arena.api.images import Images
from arena.api.model import Model, SplitModel
from arena.engine.stages.stage import StageInputs
from arena.engine.stages.training import ModelState, States, Train, TrainingLog
from arena.models.copying import private_copy
from arena.models.features import features_and_scores
from arena.plugins.trained import TrainedModel
from arena.seeding import stream
from arena.state import snapshot
from arena.training.deployment import accuracy
from arena.training.hooks import Hooks
from arena.training.recipe import Blueprint


class _Half(nn.Module):
    """A user's layers get a contiguous copy, so that they may call `view` or work in place."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.clone(memory_format=torch.contiguous_format))  # type: ignore[no-any-return]


class _Logarithm(nn.Module):
    """Attacks expect logits, and a softmax would flatten their gradients while hiding nothing."""

    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


@dataclass
class _Halves(Model):
    entry: TrainedModel

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        return list(map(_Half, private_copy(self.entry.halves.value).children()))

    def head(self, features: int, classes: int) -> Sequence[nn.Module]:
        return [nn.Identity()]


class _GivenModel(SplitModel):
    def finish(self, z: Tensor) -> tuple[Tensor, Tensor]:
        classify = nn.Sequential(self.server, self.neck, self.classifier)
        return features_and_scores(classify, self.server.modules(), z)


@dataclass(frozen=True)
class GivenBlueprint(Blueprint):
    """Its models have the user's weights, and her layout in memory."""

    model: _Halves
    is_untrained: bool = False

    @classmethod
    def of(cls, entry: TrainedModel) -> Self:
        return cls(_Halves(entry), cut=1, seed=0)

    def with_other_weights(self, seed: int) -> Self:
        return replace(self, seed=seed, is_untrained=True)

    def build(
        self, defenses: Iterable[Defense], data: Images, classes: int, device: torch.device
    ) -> tuple[SplitModel, Hooks]:
        with stream(self.seed, "build"), torch.no_grad():
            model = _GivenModel(self.model, self.cut, data.shape, classes)
            answers = model(torch.rand(2, *data.shape))
            if answers.min() >= 0 and (answers.sum(1) - 1).abs().max() < 1e-4:
                model.classifier = _Logarithm()
            if self.is_untrained:
                _forget(model.train())
        hooks = Hooks(map(copy.deepcopy, defenses))
        hooks.coder = self.model.entry
        return model.to(device), hooks


def _forget(model: nn.Module) -> None:
    """Give every parameter new values, even in a layer that cannot reset itself."""
    for weight in model.requires_grad_(False).parameters():
        if weight.is_floating_point():
            weight.normal_(0, float(weight.square().mean().sqrt()))
    for layer in model.modules():
        if type(layer).__module__.startswith("torch.") and hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Train):
    """It leaves what a training would, so that every later stage treats the two alike."""

    name = "Load"

    def seconds(self, inputs: StageInputs) -> None:
        """The arena did not see the training, so its time is unknown."""

    def run(self, inputs: StageInputs) -> tuple[TrainingLog, States]:
        test = inputs.images("test")
        model, _ = self.blueprint.build((), test, inputs.splits.classes(), inputs.ctx.device)
        log = TrainingLog(curves={"accuracy": [accuracy(model, test)]}, guarantee=None)
        final = ModelState(weights=snapshot(model.state_dict()), private=[])
        return log, States(final=final, moments=[])

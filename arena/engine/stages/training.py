"""The stage that trains a model for one phase."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import torch

from arena.api.defense import Defense, Phase, training_parts
from arena.api.images import Images
from arena.api.model import Normalize, SplitModel, evaluating
from arena.engine.stages.moments import Moment, Recording
from arena.engine.stages.stage import Stage, StageInputs, lineage
from arena.state import capture, snapshot
from arena.training.deployment import Trained, accuracy
from arena.training.federated import ADDED_LOSS, Federation
from arena.training.hooks import Hooks
from arena.training.recipe import Blueprint, Recipe

NORMALISATION_IMAGES = 2000


@dataclass(frozen=True, kw_only=True)
class TrainingLog:
    curves: dict[str, list[float]]
    guarantee: str | None


class ModelState(TypedDict):
    weights: dict[str, torch.Tensor]
    private: list[Any]


class States(TypedDict):
    final: ModelState
    moments: list[Moment]


@dataclass(frozen=True, eq=False, kw_only=True)
class Train(Stage[TrainingLog, States]):
    name = "Train"
    kind = "train"
    values_type = TrainingLog
    blueprint: Blueprint
    phase: Phase
    recipe: Recipe
    role: str
    previous: "Train | None" = None
    kept_epochs: tuple[int, ...] = ()

    @property
    def plugins(self) -> Sequence[Any]:
        return [self.blueprint.model, *training_parts(self.phase.defense)]

    @property
    def activity(self) -> str:
        names = (type(one).__name__ for one in (self.blueprint, *self.plugins))
        return " ".join([self.role, *names])

    def settings(self) -> Any:
        phase = {key: value for key, value in vars(self.phase).items() if key != "defense"}
        blueprint = [type(self.blueprint).__name__, self.blueprint.cut]
        return [blueprint, phase, asdict(self.recipe), self.role, self.kept_epochs]

    def run(self, inputs: StageInputs) -> tuple[TrainingLog, States]:
        federation = self.federation(inputs)
        federation.server = recording = Recording(federation, self.kept_epochs)
        self.play(federation, inputs)
        if federation.alarm:
            recording.stopped()
        model, hooks = federation.clients[0].model, federation.clients[0].hooks
        kept = States(final=_state(model, hooks), moments=recording.moments)
        added_loss = ADDED_LOSS in inputs.ctx.curves
        guarantee = None if self._follows_private_phase() else hooks.guarantee(added_loss)
        return TrainingLog(curves=dict(inputs.ctx.curves), guarantee=guarantee), kept

    def federation(self, inputs: StageInputs) -> Federation:
        ctx, data, classes = inputs.ctx, inputs.images(self.role), inputs.splits.classes(self.role)
        defenses = training_parts(self.phase.defense)
        model, hooks = self.blueprint.build(defenses, data, classes, ctx.device)
        if self.previous:
            ctx.precision = ctx.precision or self.previous.precision_used(inputs)
            self._inherit(model, inputs.tensors(self.previous)["final"]["weights"])
        if self.phase.fit_normalisation:
            fit_normalisation(model, data)
        return Federation(model, hooks, data, classes, self.phase, self.recipe, ctx)

    def seconds(self, inputs: StageInputs) -> float | None:
        """Return how long this phase and the earlier ones took."""
        phases = (inputs.cache.stage_result(one.key) for one in lineage(self))
        return sum(phase.seconds for phase in phases if phase)

    def precision_used(self, inputs: StageInputs) -> str:
        """What `auto` meant on the machine that ran this stage. Later phases and replays follow."""
        return str(inputs.stage_result(self).machine["precision"])

    def play(self, federation: Federation, inputs: StageInputs) -> None:
        model, hooks = federation.clients[0].model, federation.clients[0].hooks
        for _ in federation.epochs():
            if self.role == "private":
                inputs.ctx.log("accuracy", _accuracy_so_far(model, hooks, inputs))

    def _follows_private_phase(self) -> bool:
        earlier = self.previous
        return bool(earlier and (earlier.role == "private" or earlier._follows_private_phase()))

    def _inherit(self, model: SplitModel, weights: dict[str, torch.Tensor]) -> None:
        for name in ("client", "server") if self.phase.inherit_server else ("client",):
            prefix = f"{name}."
            own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
            model.get_submodule(name).load_state_dict(own)

    def trained(self, inputs: StageInputs, parts: Sequence[Defense]) -> Trained:
        """This stage's model, behind `parts`: those that trained it and any added later."""
        state = inputs.tensors(self)["final"]
        classes = inputs.splits.classes(self.role)
        return Trained(self.blueprint, parts, classes, state["weights"], state["private"])


def fit_normalisation(model: SplitModel, data: Images) -> None:
    normalise = next(layer for layer in model.modules() if isinstance(layer, Normalize))
    normalise.fit(data[:NORMALISATION_IMAGES].floats())


def _state(model: SplitModel, hooks: Hooks) -> ModelState:
    private = [capture(vars(part)) for part in hooks.having("release")]
    return {"weights": snapshot(model.state_dict()), "private": private}


def _accuracy_so_far(model: SplitModel, hooks: Hooks, inputs: StageInputs) -> float:
    def predict(x: torch.Tensor) -> torch.Tensor:
        return model.finish(hooks.release(model.client(x), x, training=True))[1]

    with evaluating(model):
        return accuracy(predict, inputs.images("test"))

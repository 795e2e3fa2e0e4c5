"""The stage that trains the public GAN, which the tracks share."""

from dataclasses import asdict, dataclass
from typing import Any

from arena.api.views import GanBudget, Prior
from arena.engine.stages.stage import NoValues, Stage, StageInputs
from arena.toolkit.gan import load_public_gan, train_public_gan


@dataclass(frozen=True, eq=False, kw_only=True)
class PublicGan(Stage[NoValues, Any]):
    name = "PublicGan"
    kind = "prepare"
    budget: GanBudget

    def settings(self) -> Any:
        return asdict(self.budget)

    def run(self, inputs: StageInputs) -> tuple[NoValues, Any]:
        public = inputs.images("public").floats()
        return NoValues(), train_public_gan(public, self.budget, inputs.ctx)

    def prior(self, inputs: StageInputs) -> Prior:
        weights, shape = inputs.tensors(self), inputs.splits["public"].shape
        return load_public_gan(weights, shape, self.budget.width, inputs.ctx.device)

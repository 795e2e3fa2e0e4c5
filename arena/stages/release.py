"""The stage in which the victim puts its model to use, and so shows its accuracy and its cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arena.contracts.defense import Defense
from arena.contracts.images import Images
from arena.seeding import stream
from arena.stages.stage import AnyStage, Stage, Workbench
from arena.stages.training import Train, TrainingLog
from arena.training.deployment import Deployed, accuracy
from arena.training.interception import Intercepted, intercept


@dataclass(frozen=True, kw_only=True)
class Price(TrainingLog):
    accuracy: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Release(Stage[Price, Intercepted]):
    """One copy of the defense gives both the accuracy and the activations that are attacked."""

    name = "Release"
    kind = "score"
    values_type = Price
    train: Train
    parts: Sequence[Defense]
    epoch: int | None
    victim_count: int

    @property
    def parents(self) -> Sequence[AnyStage]:
        return [self.train]

    @property
    def plugins(self) -> Sequence[Any]:
        return self.parts

    def settings(self) -> Any:
        return [self.epoch, self.victim_count]

    def deploy(self, bench: Workbench, data: Images, fresh: bool) -> Deployed:
        trained = self.train.trained(bench, self.parts, self.epoch)
        return trained.deploy(data, fresh, as_in_training=self.epoch is not None)

    def victims(self, bench: Workbench) -> Images:
        return bench.splits["private"][: self.victim_count].to(bench.ctx.device)

    def _measured(self, bench: Workbench) -> tuple[Deployed, float]:
        victim = self.deploy(bench, bench.images("private"), fresh=False)
        return victim, accuracy(victim, bench.images("test"))

    def victim(self, bench: Workbench) -> Deployed:
        """For other stages: the copy that `run` measured, as far as its seed decides it."""
        with stream(self.seed, self.name):
            return self._measured(bench)[0]  # Measuring also draws what is made on first use.

    def run(self, bench: Workbench) -> tuple[Price, Intercepted]:
        victim, task_accuracy = self._measured(bench)
        price = Price(accuracy=task_accuracy, **vars(bench.values(self.train)))
        return price, intercept(victim.send, self.victims(bench).floats())

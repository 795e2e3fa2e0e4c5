"""The release of a model that is given and not trained."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from arena.api.images import Images
from arena.auditing.model.cuts import Cut, Half
from arena.engine.stages.release import Sending, TuningImages
from arena.engine.stages.stage import StageInputs
from arena.errors import Diverged
from arena.seeding import stream
from arena.training.deployment import Deployed, Sender, batch_size, equip
from arena.training.interception import Intercepted, intercept

ANSWERS, MOST_DRAWS = 256, 4
GUIDE_IMAGES, GUIDE_VICTIMS = 48, 4


class _Arranged(Sender):
    """The defense meets the layer's own shape, and the attacker lays the message out as a map."""

    def __init__(self, sender: Sender, arrange: Half) -> None:
        super().__init__(nn.Sequential(sender.client, arrange), sender.parts)
        self.sender, self.arrange = sender, arrange

    def forward(self, x: Tensor) -> Tensor:
        return self.arrange.function(self.sender(x))

    def message(self, x: Tensor) -> Tensor:
        return self.sender.message(x)


@dataclass(frozen=True)
class Utility:
    agreement: float | None = None
    accuracy: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class GivenRelease(Sending[Utility, Intercepted]):
    name = "GivenRelease"
    values_type = Utility
    cut: Cut
    arranged: bool
    """If this is set, attacks get the message in the cut's `layout`."""

    def settings(self) -> Any:
        return [self.cut.fingerprint, self.victim_count, self.arranged]

    def deploy(self, inputs: StageInputs, data: Images, fresh: bool) -> Deployed:
        """Every copy is fresh, since no defense took part in training."""
        copies = [(copy.deepcopy(part), None) for part in self.parts]
        deployed = equip(self.cut.halves, copies, data, inputs.splits.classes())
        if self.arranged and self.cut.layout:
            deployed.send = _Arranged(deployed.send, Half(self.cut.layout))
        return deployed

    def utility(self, victim: Deployed, data: Images) -> float:
        return self.agreement(victim, data) or 0.0

    def tuning_images(self, inputs: StageInputs) -> TuningImages:
        images = inputs.splits["auxiliary"][:ANSWERS].to(inputs.ctx.device)
        count = min(GUIDE_VICTIMS, len(images) // 3)
        draws = min(MOST_DRAWS, math.ceil(ANSWERS / len(images))) if self.parts else 1
        return TuningImages(images, draws, images[:count], images[count:GUIDE_IMAGES])

    @torch.no_grad()
    def warm_up(self, victim: Deployed, inputs: StageInputs) -> None:
        victim.send(self.victims(inputs)[:2].floats())

    def run(self, inputs: StageInputs) -> tuple[Utility, Intercepted]:
        victim = self.victim(inputs)
        sent = intercept(victim.send, self.victims(inputs).floats())
        if not sent["activations"].isfinite().all():
            raise Diverged("What is sent is not finite")
        others = inputs.splits["auxiliary"][:ANSWERS].to(inputs.ctx.device)
        agreement = self.agreement(victim, inputs.images("private"), others)
        if not inputs.splits.has("test"):
            return Utility(agreement), sent
        tested = inputs.images("test")
        answers = torch.cat([defended for _, defended in self._answers(victim, tested)])
        return Utility(agreement, (answers.argmax(1) == tested.labels).double().mean().item()), sent

    def agreement(
        self, victim: Deployed, data: Images, others: Images | None = None
    ) -> float | None:
        """Neighbours are also sought among the `others`, since a few images have no near ones."""
        if (reading := self.cut.reading) is None:
            return None
        answers = list(self._answers(victim, data))
        if others and self.parts and reading.kind == "neighbours":
            answers += self._answers(victim, others)
        plain, defended = map(torch.cat, zip(*answers, strict=True))
        if self.parts and not defended[plain.isfinite()].isfinite().all():
            raise Diverged("Behind the defense, the model's outputs are not finite")
        return reading.agreement(plain, defended)[: len(data)].mean().item()

    @torch.no_grad()
    def _answers(self, victim: Deployed, data: Images) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield outputs without and with the defense. A random model draws the same for both."""

        def finish(z: Tensor, number: int) -> Tensor:
            with stream("server", number):
                return victim.model.finish(z)[1]

        def defend(z: Tensor, x: Tensor) -> Tensor:
            return Sender(Half(lambda _: z.clone()), victim.send.parts).forward(x)

        for number, (x, _) in enumerate(data.batches(batch_size(data.pixels))):
            z = victim.model.client(x)
            plain = finish(z, number)
            yield plain, finish(defend(z, x), number) if self.parts else plain

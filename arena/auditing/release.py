"""The release of a model that is given and not trained, and trying a defense's setting on it."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.api.images import Images
from arena.api.score import Score
from arena.auditing.cuts import Cut, Half
from arena.engine.stages.stage import AnyStage, Stage, Workbench
from arena.errors import Diverged
from arena.scoring.reconstructions import measure
from arena.seeding import stream
from arena.toolkit.pairs import is_random
from arena.tracks.activations.attempt import Attempt
from arena.tracks.track import Tried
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
class GivenRelease(Stage[Utility, Intercepted]):
    """It serves the stages that attack and measure just as a trained model's `Release` does."""

    name = "GivenRelease"
    kind = "score"
    values_type = Utility
    cut: Cut
    parts: Sequence[Defense]
    victim_count: int
    arranged: bool
    """Whether attacks get the message in the cut's `layout`."""

    @property
    def plugins(self) -> Sequence[Any]:
        return self.parts

    def settings(self) -> Any:
        return [self.cut.fingerprint, self.victim_count, self.arranged and repr(self.cut.layout)]

    def deploy(self, bench: Workbench, data: Images, fresh: bool) -> Deployed:
        """Every copy is fresh, since no defense took part in training."""
        copies = [(copy.deepcopy(part), None) for part in self.parts]
        deployed = equip(self.cut.halves, copies, data, bench.splits.classes())
        if self.arranged and self.cut.layout:
            deployed.send = _Arranged(deployed.send, Half(self.cut.layout))
        return deployed

    def victims(self, bench: Workbench) -> Images:
        return bench.splits["private"][: self.victim_count].to(bench.ctx.device)

    def victim(self, bench: Workbench) -> Deployed:
        with stream(self.seed, self.name):
            victim = self.deploy(bench, bench.images("private"), fresh=False)
            with torch.no_grad():  # This draws what is made on first use.
                victim.send(self.victims(bench)[:2].floats())
        return victim

    def run(self, bench: Workbench) -> tuple[Utility, Intercepted]:
        victim = self.victim(bench)
        sent = intercept(victim.send, self.victims(bench).floats())
        if not sent["activations"].isfinite().all():
            raise Diverged("What is sent is not finite")
        others = bench.splits["auxiliary"][:ANSWERS].to(bench.ctx.device)
        agreement = self.agreement(victim, bench.images("private"), others)
        if not bench.splits.has("test"):
            return Utility(agreement), sent
        tested = bench.images("test")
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
        """The outputs without and with the defense. A random model draws the same for both."""

        def finish(z: Tensor, number: int) -> Tensor:
            with stream("server", number):
                return victim.model.finish(z)[1]

        def defend(z: Tensor, x: Tensor) -> Tensor:
            return Sender(Half(lambda _: z.clone()), victim.send.parts).forward(x)

        for number, (x, _) in enumerate(data.batches(batch_size(data.pixels))):
            z = victim.model.client(x)
            plain = finish(z, number)
            yield plain, finish(defend(z, x), number) if self.parts else plain


@dataclass(frozen=True, eq=False, kw_only=True)
class GivenTryout(Stage[Tried, None]):
    """Agreement stands for accuracy. No private image has a say in the setting."""

    name = "GivenTryout"
    kind = "attack"
    values_type = Tried
    release: GivenRelease
    guide: Attack
    score: Score

    @property
    def parents(self) -> Sequence[AnyStage]:
        return [self.release]

    @property
    def plugins(self) -> Sequence[Any]:
        return [self.guide, self.score]

    def run(self, bench: Workbench) -> tuple[Tried, None]:
        images = bench.splits["auxiliary"][:ANSWERS].to(bench.ctx.device)
        victim, count = self.release.victim(bench), min(GUIDE_VICTIMS, len(images) // 3)
        attacked, known = images[:count], images[count:GUIDE_IMAGES]
        noisy = bool(self.release.parts) and is_random(victim.send, attacked.floats())
        draws = min(MOST_DRAWS, math.ceil(ANSWERS / len(images))) if noisy else 1
        kept = [self.release.agreement(victim, images) for _ in range(draws)]
        own_copy = self.release.deploy(bench, known, fresh=True).send
        attempt = Attempt(attack=self.guide, auxiliary=known, victims=attacked, ctx=bench.ctx)
        sent = intercept(victim.send, attacked.floats())
        found = attempt.run(sent, own_copy, lambda: victim.send).reconstructions
        score = measure(self.score, found, attacked.floats()).summary
        return Tried(fmean(one for one in kept if one is not None), score), None

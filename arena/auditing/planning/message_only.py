"""The stage that finds out whether a defense reads the image, or only the message."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arena.auditing.grades.grading import MESSAGE_ONLY
from arena.auditing.model.cuts import Half
from arena.auditing.planning.release import GivenRelease
from arena.engine.stages.stage import MatchScores, Stage, StageInputs
from arena.seeding import stream
from arena.training.deployment import Sender
from arena.training.finite import checking_later

_IMAGES = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class SwapImages(Stage[MatchScores, None]):
    """This stage gives the defense the same activations and random draws with other images."""

    name = "SwapImages"
    kind = "score"
    values_type = MatchScores
    release: GivenRelease

    def run(self, inputs: StageInputs) -> tuple[MatchScores, None]:
        x = inputs.images("private")[:_IMAGES].floats()
        with torch.no_grad():
            z = self.release.cut.client(x)

        def sent(images: Tensor) -> Tensor:
            # A new copy each time also resets a generator or a counter of the defense's own.
            parts = self.release.victim(inputs).send.parts
            with torch.no_grad(), stream("swap images"), checking_later():
                return Sender(Half(lambda _: z), parts).message(images)

        real = sent(x)
        try:
            same = torch.equal(real, sent(torch.rand_like(x)))
            if not same and not torch.equal(real, sent(x)):
                # The defense's noise ignores the seed. A NaN image still spreads if it is read.
                same = bool(sent(torch.full_like(x, torch.nan)).isfinite().all())
        except Exception:  # It fails on other images, so it reads them.
            same = False
        return MatchScores(scores={}, flags=[MESSAGE_ONLY] * same), None

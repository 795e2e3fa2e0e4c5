"""A decoder that corrects its guess in rounds, by encoding it and reading what it missed.

It starts from ridge regression. One network plays every round, at the cut's resolution: it sees the
guess, the miss at the cut, and the miss's gradient in pixels. Three small layers then polish the
pixels. A training step holds images in all rounds at once, and uses Muon (Jordan et al., 2024).
If held-out images gain by it, the last round is repeated, and plain descent on the miss follows.

Departures from Muon: float32, four Newton–Schulz steps, a momentum of 0.9 and no weight decay.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from arena import ActivationView, Attack, Context, register, require
from arena.toolkit import train_decoder


@register("refiner", version=3)
@dataclass
class Refiner(Attack):
    """A linear guess, corrected in `rounds` by a network that checks it through the client.

    Source: our own, trained with Muon (Jordan et al., 2024)
    Cost: `steps` passes of `rounds` × `batch_size` images through the client and back
    """

    budget_parameter = "steps"

    steps: int = 4000
    rounds: int = 4
    width: int = 48
    adaptive: bool = True
    batch_size: int = 4

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(1 <= self.rounds <= 32, "rounds must be from 1 to 32")
        require(1 <= self.width <= 1024, "width must be from 1 to 1024")
        require(1 <= self.batch_size <= 1024, "batch_size must be from 1 to 1024")

    def unopposed(self) -> Attack:
        return replace(self, adaptive=True)

    def run(self, view: ActivationView, ctx: Context) -> Tensor:
        decode = train_decoder(
            view.encode if self.adaptive else view.client,
            view.client,
            view.auxiliary,
            steps=self.steps,
            rounds=self.rounds,
            width=self.width,
            batch_size=self.batch_size,
            ctx=ctx,
        )
        return decode(view.activations)

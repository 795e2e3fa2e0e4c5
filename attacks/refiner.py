"""A decoder that corrects its guess in rounds, by encoding it and reading what it missed.

It starts from ridge regression and trains all rounds together on fresh pairs, with Muon (Jordan
et al., 2024). Each round sees the guess, the miss at the cut, and the miss's gradient in pixels.
The rounds work at the cut's resolution, and three small layers then polish the pixels. Where a
defense mirrors, moves or relights each image at random, it draws the image as it was encoded, not
a blend: that raises its plain error and lowers its aligned one.

Departures from Muon: float32, four Newton–Schulz steps, a momentum of 0.9 and no weight decay.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from arena import ActivationView, Attack, Context, register, require
from arena.toolkit import train_decoder


@register("refiner", version=1)
@dataclass
class Refiner(Attack):
    """A linear guess, corrected in `rounds` by a network that checks it through the client.

    Source: our own, trained with Muon (Jordan et al., 2024)
    Cost: `steps` batches of 8, each through the client and back once per round
    """

    budget_parameter = "steps"

    steps: int = 4000
    rounds: int = 4
    width: int = 48
    adaptive: bool = True

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(1 <= self.rounds <= 32, "rounds must be from 1 to 32")
        require(1 <= self.width <= 1024, "width must be from 1 to 1024")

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
            ctx=ctx,
        )
        return decode(view.activations)

"""A sieve at the cut: one more learnt layer, and then a noisy channel from the first step on.

A noisy channel carries only so much. A shallow client's activations are nearly linear in the
pixels, so whatever gets through is mostly picture, and a linear bottleneck can only mix them. With
a hidden layer the client can work out evidence for the class first, and the task's gradient teaches
it to spend the channel on that. The message is centred, so no power is wasted on its mean.

The noise is fresh for each message. Noise that repeats with its image would cancel when a server
subtracts two epochs' messages.
"""

from dataclasses import dataclass

from torch import nn

from arena import DefenseContext, SplitModel, register, require
from arena.defenses.gaussian_channel import GaussianChannel


@register("sieve", version=1)
@dataclass
class Sieve(GaussianChannel):
    """Recode the activations with one hidden layer, and send them through a Gaussian channel.

    Source: our own, after deep joint source-channel coding (Bourtsoulatze et al., 2019)
    Against: reconstruction from activations
    Cost: one training, and two more convolutions on the client
    """

    expansion: int = 2
    """The hidden layer has this many times as many channels as the cut."""
    tunable = {"sigma": (0.1, 8.0)}

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.expansion <= 64, "expansion must be from 1 to 64")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        require(len(model.cut_shape) == 3, "a sieve needs a convolutional map at the cut")
        channels = model.cut_shape[0]
        hidden = self.expansion * channels
        model.client.extend(
            [
                nn.Conv2d(channels, hidden, 3, padding=1, bias=False),
                nn.BatchNorm2d(hidden),
                nn.ReLU(),
                nn.Conv2d(hidden, channels, 1, bias=False),
                nn.BatchNorm2d(channels, affine=False),
            ]
        )

"""Vector quantisation (van den Oord et al., NeurIPS 2017, arXiv:1711.00937) of the message.

At each position of the cut, the vector of channels gives way to the nearest of a few learnt
codewords, so the client needs to send only its index. The gradient passes straight through, and a
commitment term keeps the vectors near their codewords. With `channels`, each position has several
shorter vectors, which share the codebook.

Departures: the paper's autoencoder is no defense, and here the task trains the client. The vectors
are batch-normalised first, which keeps the codewords in use. The codebook's term is a mean for each
codeword, so that rare and common ones follow their vectors equally fast.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Defense, DefenseContext, SplitModel, add_loss, register, require

MOST_CODES = 4096


@register("vq", version=1)
@dataclass
class VectorQuantiser(Defense):
    """Send only the index of the nearest learnt codeword for each position of the cut.

    Source: the quantiser of van den Oord et al., NeurIPS 2017, arXiv:1711.00937
    Against: reconstruction from activations
    Cost: one training, and a product with the codebook for each position
    """

    codes: int = 16
    """How many codewords there are to choose from."""
    channels: int | None = None
    commitment: float = 0.25
    in_training = True
    tunable = {"codes": (512, 2)}

    def __post_init__(self) -> None:
        require(2 <= self.codes <= MOST_CODES, f"codes must be from 2 to {MOST_CODES}")
        require(self.channels is None or self.channels >= 1, "channels starts at 1")
        require(self.commitment >= 0, "commitment must be at least 0")

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        self.values_per_code = width = self.channels or model.cut_shape[0]
        self.bits_per_value = math.log2(self.codes) / width
        self.normalise = nn.BatchNorm1d(width, affine=False)
        # Short codewords all start out nearest to some of the vectors.
        self.codebook = nn.Embedding(self.codes, width)
        nn.init.normal_(self.codebook.weight, std=width**-0.5)

    def setup(self, ctx: DefenseContext) -> None:
        sent = ctx.model.cut_shape[0]  # A later part of a sum may have narrowed the cut.
        require(
            sent % self.values_per_code == 0,
            f"vq has codewords of {self.values_per_code} channels, but the cut has {sent}; set "
            f"channels to a divisor of {sent}",
        )

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        last = z.movedim(1, -1)
        vectors, book = self.normalise(last.reshape(-1, self.values_per_code)), self.codebook.weight
        with torch.no_grad():
            nearest = (vectors @ book.T - book.square().sum(1) / 2).argmax(1)
        chosen: Tensor = self.codebook(nearest)
        if self.codebook.training:
            uses = book.new_zeros(self.codes).index_add(0, nearest, book.new_ones(len(nearest)))
            add_loss(((chosen - vectors.detach()).square().sum(1) / uses[nearest]).sum() / 2)
            add_loss(self.commitment * F.mse_loss(vectors, chosen.detach()))
        sent: Tensor = chosen.detach() + (vectors - vectors.detach())
        return sent.view(last.shape).movedim(-1, 1)

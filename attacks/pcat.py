"""PCAT (Gao and Zhang, USENIX Security 2023): train a stand-in that suits the server's layers.

The server's layers have grown around the client, so a stand-in that they classify well comes to
send much what the client sends. Its batches have the labels of the client's, as in SDAR's code.

Departures: the stand-in has the client's architecture, learns from the first step at a higher
rate, and goes on after training. The decoder is trained last, under noise, and reads activations
after matching each channel's mean and deviation. Images are not refined one by one.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from arena import register
from arena.toolkit import Mimic


@register("pcat", version=1)
@dataclass
class Pcat(Mimic):
    """Fit a stand-in for the client to the server's own layers, and invert it.

    Source: Gao and Zhang, USENIX Security 2023
    Cost: the training again, and a pass of the whole model for each step of its own
    """

    def distance(self, z: Tensor, y: Tensor) -> Tensor:
        images, labels = self.stand_in.ours(like=y)
        return F.cross_entropy(self.server(self.stand_in.clone(images)), labels)

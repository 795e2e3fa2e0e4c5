"""The seam at the cut: the server's turn in training."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from arena.api.losses import Terms, collecting_losses
from arena.api.model import SplitModel
from arena.api.servers import Turn
from arena.training.precision import autocast


@dataclass(frozen=True)
class Answer:
    losses: Tensor
    """The gradient, as one loss per image whose derivative it is. In this form a defense's own
    terms join the same backward pass, and DP-SGD can clip each image's share."""
    task: Tensor
    features: Tensor
    logits: Tensor
    terms: Terms
    """What a defense's layers on the server gave to `add_loss`."""


class Server:
    """The honest server. A watcher or a forger takes its place by overriding `turn`."""

    def __init__(self, model: SplitModel, precision: str) -> None:
        self.model, self.precision = model, precision

    def turn(self, turn: Turn) -> Answer:
        with autocast(self.precision, turn.z.device), collecting_losses() as terms:
            features, logits = self.model.finish(turn.z)
        features, logits = features.float(), logits.float()
        task = F.cross_entropy(logits, turn.y, reduction="none")
        return Answer(task, task, features, logits, terms)

    def state(self) -> Any:
        """Return what must survive an interruption, besides the model."""
        return None

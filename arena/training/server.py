"""The seam at the cut: the server's turn in training."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.model import SplitModel
from arena.api.servers import Turn
from arena.training.recipe import Recipe


@dataclass(frozen=True)
class Answer:
    losses: Tensor
    """The gradient, as one loss per image whose derivative it is. In this form a defense's own
    terms join the same backward pass, and DP-SGD can clip each image's share."""
    task: Tensor
    features: Tensor
    logits: Tensor


def precision(recipe: Recipe, like: Tensor) -> AbstractContextManager[Any]:
    """For the model's own layers. Defenses, losses and what crosses the cut stay in float32."""
    if recipe.precision == "float32":  # Even a disabled autocast refuses some devices.
        return nullcontext()
    return torch.autocast(like.device.type, torch.bfloat16)


class Server:
    """The honest one. A watcher or a forger takes its place by overriding `turn`."""

    def __init__(self, model: SplitModel, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe

    def turn(self, turn: Turn) -> Answer:
        with precision(self.recipe, turn.z):
            features, logits = self.model.finish(turn.z)
        task = F.cross_entropy(logits.float(), turn.y, reduction="none")
        return Answer(task, task, features.float(), logits.float())

    def state(self) -> Any:
        """Whatever else than the model must survive an interruption."""
        return None

"""The control that does without a server: the client with a small head, which sends its answer."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.defense import Defense
from arena.api.images import Images
from arena.api.model import SplitModel
from arena.seeding import stream
from arena.toolkit.inverters import as_map
from arena.training.hooks import Hooks
from arena.training.recipe import Blueprint

GRID = 4
RATE_SHARE = 0.3
"""One linear layer on many normalised features needs a lower rate than a deep server."""


class _Pool(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        grid = as_map(z)
        return F.adaptive_avg_pool2d(grid, (min(GRID, grid.shape[2]), min(GRID, grid.shape[3])))


@dataclass(frozen=True)
class ClientAlone(Blueprint):
    """The server's layers give way to pooling, BatchNorm and one linear layer."""

    def build(
        self, defenses: Iterable[Defense], data: Images, classes: int, device: torch.device
    ) -> tuple[SplitModel, Hooks]:
        model, hooks = super().build(defenses, data, classes, device)
        model.server, model.neck = nn.Sequential(_Pool()), nn.Sequential(nn.Flatten())
        features = model.feature_count
        with stream(self.seed, "head"):
            model.neck.append(nn.BatchNorm1d(features))
            model.classifier = nn.Linear(features, classes)
        return model.to(device), hooks

"""Linear decoders in closed form, from which a trained one starts."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.toolkit.cells import Cells, Standardiser
from arena.toolkit.pairs import Pairs

_PENALTIES = (1e-5, 1e-3, 1e-2, 1e-1, 1.0)
_MAX_ROWS = 2**14
_MAX_CHANNELS_WITH_NEIGHBOURS = 256


class LinearDecoder:
    """Ridge regression from each position's neighbourhood to the pixels beneath it.

    The penalty is chosen on `held_out`. With `flat`, one regression reads the whole activation.
    """

    def __init__(self, pairs: Pairs, held_out: Pairs, flat: bool = False) -> None:
        self.standardise = Standardiser(pairs.z, flat)
        grid, channels = self.standardise.grid, self.standardise.channels
        self.cells = Cells(pairs.images.shape[1:], grid)
        self.reach = 3 if max(grid) > 1 and channels <= _MAX_CHANNELS_WITH_NEIGHBOURS else 1
        self.regress = _ridge(*self._table(pairs), *self._table(held_out))

    def __call__(self, z: Tensor) -> Tensor:
        cells = self.regress(self._neighbourhoods(z)).unflatten(0, (-1, *self.cells.grid))
        return self.cells.join(cells.permute(0, 3, 1, 2))

    def _neighbourhoods(self, z: Tensor) -> Tensor:
        padded = F.pad(self.standardise(z), (self.reach // 2,) * 4)
        windows = padded.unfold(2, self.reach, 1).unfold(3, self.reach, 1)
        return windows.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(0, 2)

    def _table(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        count = math.ceil(_MAX_ROWS / math.prod(self.cells.grid))
        blocks = self.cells.split(pairs.images[:count]).permute(0, 2, 3, 1).flatten(0, 2)
        return self._neighbourhoods(pairs.z[:count]), blocks


def _ridge(x: Tensor, y: Tensor, held_x: Tensor, held_y: Tensor) -> Callable[[Tensor], Tensor]:
    """Solve a ridge regression with the smaller of its two Gram matrices."""
    centre, mean = x.mean(0), y.mean(0)
    x, y, held_x, held_y = x - centre, y - mean, held_x - centre, held_y - mean
    primal = x.shape[1] <= len(x)
    gram, right, held_x = (x.T @ x, x.T @ y, held_x) if primal else (x @ x.T, y, held_x @ x.T)
    gram = gram.double()
    unit = gram.diagonal().mean().clamp_min(1e-12) * torch.eye(len(gram), device=x.device)

    def solve(penalty: float, columns: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(gram + penalty * unit)
        return torch.cholesky_solve(columns.double(), factor).float().where(failed == 0, math.nan)

    def error(penalty: float) -> float:
        if len(held_x) < right.shape[1]:
            guesses = solve(penalty, held_x.T).T @ right
        else:
            guesses = held_x @ solve(penalty, right)
        return F.mse_loss(guesses, held_y).nan_to_num(math.inf).item()

    weights = solve(min(_PENALTIES, key=error), right)
    if primal:
        return lambda rows: torch.addmm(mean, rows - centre, weights)
    return lambda rows: torch.addmm(mean, (rows - centre) @ x.T, weights)

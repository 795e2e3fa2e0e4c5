"""How much a score depends on which images were attacked."""

import copy
import math

import torch
from torch import Tensor

from arena.api.score import Score

GROUPS = 16


def pseudo_values(score: Score, values: Tensor, originals: Tensor) -> list[float]:
    """Return what each group of images says the score is, by leaving it out (Tukey's jackknife).

    A group may be too small to summarise alone, but the rest of the images never are.
    """
    groups, own = min(GROUPS, len(values) // 2), copy.deepcopy(score)
    if groups < 2:
        return []
    group = torch.arange(len(values), device=values.device) * groups // len(values)
    whole = float(own.summarise(values, originals))
    rests = (float(own.summarise(values[group != g], originals[group != g])) for g in range(groups))
    found = [float(f"{groups * whole - (groups - 1) * rest:.4g}") for rest in rests]
    return found if all(map(math.isfinite, found)) else []

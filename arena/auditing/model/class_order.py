"""Which output of a classifier stands for which class, as its own answers tell."""

from collections.abc import Sequence

import torch
from torch import Tensor

from arena.notices import examples

_CLEAR_GAIN = 0.1


def answer_shares(answers: Sequence[Tensor], width: int) -> Tensor:
    """Given the answers for each class, return how often each class gets each output."""
    return torch.stack([own.bincount(minlength=width) / max(1, len(own)) for own in answers]).cpu()


def balanced_accuracy(shares: Tensor, outputs: Sequence[int]) -> float:
    return shares[range(len(outputs)), list(outputs)].mean().item()


def halfway(classes: int) -> float:
    """Return the accuracy that is halfway from a guess to no error."""
    return (1 + 1 / classes) / 2


def told_outputs(shares: Tensor, listed: Sequence[int] | None) -> list[int] | None:
    """Return each class's output, if the answers are sure of it and clearly beat `listed`."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    best: list[int] = linear_sum_assignment(shares.numpy(), maximize=True)[1].tolist()
    found = balanced_accuracy(shares, best)
    is_better = listed is None or found > balanced_accuracy(shares, listed) + _CLEAR_GAIN
    return best if is_better and found >= halfway(len(shares)) else None


def told_note(names: Sequence[str], outputs: Sequence[int]) -> str:
    pairs = [f"{name} is {output}" for name, output in zip(names, outputs, strict=False)]
    return f"The model's answers tell which output is which class: {examples(pairs)}"

"""Muon (Jordan et al., 2024): momentum whose matrix is made orthogonal before each step.

Departures: it takes kernels of any shape, and computes in the weights' own precision, since
bfloat16 is slow on many CPUs. It makes four Newton–Schulz steps, not five.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_STEPS = 4
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x: Tensor = matrix / matrix.norm().clamp_min(1e-20)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class Muon(torch.optim.Optimizer):
    """For the matrices and kernels of hidden layers. Leave biases and the last layer to Adam."""

    def __init__(self, weights: Iterable[Tensor], lr: float = 0.03, momentum: float = 0.9) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum})
        if any(weight.ndim < 2 for group in self.param_groups for weight in group["params"]):
            raise ValueError("Muon takes only matrices and kernels; give the rest to Adam")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                # The order of the columns is free, and this one copies nothing in channels-last.
                ahead = weight.grad.lerp(state["velocity"], group["momentum"]).movedim(1, -1)
                update = orthogonalise(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
                weight.sub_(update, alpha=group["lr"])
        return loss

"""Muon (Jordan et al., 2024): momentum whose matrix is made orthogonal before each step.

Departures: it takes kernels of any shape, and computes in the weights' own precision, since
bfloat16 is slow on many CPUs. It makes four Newton–Schulz steps, not five.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ_STEPS, _SHORT_RUN = 4, 200
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


def orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Keep each matrix's singular vectors, and bring all but the smallest singular values near 1.

    The iteration runs on the Gram matrices, which are small. All those of one size share a batch.
    """
    norms = torch._foreach_clamp_min(torch._foreach_norm(list(matrices)), 1e-20)
    wide = [x.T if len(x) > x.shape[1] else x for x in torch._foreach_div(list(matrices), norms)]
    for side in {len(x) for x in wide}:
        members = [index for index, x in enumerate(wide) if len(x) == side]
        grams = torch.stack([wide[index] @ wide[index].T for index in members])
        for index, factor in zip(members, _inverse_roots(grams), strict=True):
            wide[index] = factor @ wide[index]
    return [x if x.shape == old.shape else x.T for x, old in zip(wide, matrices, strict=True)]


def _inverse_roots(grams: Tensor) -> Tensor:
    """The product of the factors by which the Newton–Schulz steps would multiply each matrix."""
    factors: list[Tensor] = []
    for _ in range(_NEWTON_SCHULZ_STEPS):
        if factors:
            grams = factors[-1] @ grams @ factors[-1]
        factors.append(grams.baddbmm(grams, grams, beta=_CUBIC, alpha=_QUINTIC))
        factors[-1].diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return reduce(torch.bmm, reversed(factors))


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
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._move(weights, group["lr"], group["momentum"])
        return loss

    def _move(self, weights: list[Any], rate: float, momentum: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, gradients, 1 - momentum)
        # The order of the columns is free, and this one copies nothing in channels-last.
        ahead = [x.movedim(1, -1) for x in torch._foreach_lerp(gradients, velocities, momentum)]
        matrices = orthogonalise([x.flatten(1) for x in ahead])
        updates = [m.reshape(x.shape).movedim(-1, 1) for m, x in zip(matrices, ahead, strict=True)]
        torch._foreach_sub_(weights, updates, alpha=rate)


def muon_and_adam(
    net: nn.Module, kernels: list[Any], muon_rate: float, adam_rate: float
) -> list[torch.optim.Optimizer]:
    """Muon trains the `kernels`, and Adam the network's other weights."""
    others = [weight for weight in net.parameters() if all(weight is not k for k in kernels)]
    return [Muon(kernels, muon_rate), torch.optim.Adam(others, adam_rate, (0.9, 0.99), fused=True)]


def one_cycle(step: int, steps: int, warm_up: float) -> float:
    """The share of the full rate. It rises and falls linearly, and peaks lower in a long run."""
    progress, peak = (step + 0.5) / steps, min(1, math.sqrt(_SHORT_RUN / steps))
    return peak * min(progress / warm_up, (1 - progress) / (1 - warm_up))


def step_all(optimizers: Sequence[torch.optim.Optimizer], share: float) -> None:
    """Step each optimizer at this share of its full rate."""
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * share
        optimizer.step()

"""BiDO (Peng et al., KDD 2022, arXiv:2206.05483): keep the label, forget the image.

The dependence of each tapped layer on the image is penalised, and that on the label rewarded. The
paper's weights are (0.05, 0.5) for HSIC on CelebA and (1, 50) for COCO on MNIST.

Departures: the taps are the blocks that shrink the map, which in VGG-16 are the paper's five.
Training follows the protocol's SGD, not Adam.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from arena import Defense, DefenseContext, Step, register, require

BANDWIDTH, RIDGE = 5.0, 1e-5


def gaussian_kernel(samples: Tensor) -> Tensor:
    rows = samples.flatten(1)
    gram = (rows @ rows.T).double()
    squared_distances = (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clamp_min(0)
    return (-squared_distances / (2 * BANDWIDTH**2 * rows.shape[1])).exp()


def hsic(a: Tensor, b: Tensor) -> Tensor:
    """The normalised HSIC of two kernel matrices."""
    ridge = RIDGE * len(a) * torch.eye(len(a), dtype=a.dtype, device=a.device)
    centred = torch.stack([kernel - kernel.mean(1, keepdim=True) for kernel in (a, b)])
    first, second = torch.linalg.solve_ex(centred + ridge, centred, left=False).result
    value: Tensor = (first * second.T).sum()
    return value


def coco(a: Tensor, b: Tensor) -> Tensor:
    first, second = (k - k.mean(0) - k.mean(1, keepdim=True) + k.mean() for k in (a, b))
    # The guard keeps the root's gradient finite for a batch of one class.
    return ((first @ second).square().sum() + 1e-30).pow(0.25) / len(a)


class _Taps:
    """Holds the latest output of each block that shrinks the map. Checkpoints leave it out."""

    def __init__(self) -> None:
        self.outputs: dict[nn.Module, Tensor] = {}

    def __call__(self, block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if block.training and output.shape[2:].numel() < inputs[0].shape[2:].numel():
            self.outputs[block] = output


@register("bido", version=1)
@dataclass
class Bido(Defense):
    """Penalise the hidden layers' dependence on the image, and reward that on the label.

    Source: Peng et al., KDD 2022, arXiv:2206.05483
    Against: class inversion
    Cost: one training, with a kernel matrix per tapped layer and step
    """

    measure: Literal["hsic", "coco"] = "hsic"
    image_weight: float = 0.05
    """The weight of the penalty."""
    label_weight: float = 0.5
    """The weight of the reward."""
    tunable = {"image_weight": (0.001, 10.0)}

    def __post_init__(self) -> None:
        require(min(self.image_weight, self.label_weight) >= 0, "the weights must be at least 0")

    def setup(self, ctx: DefenseContext) -> None:
        self.taps = _Taps()
        for block in (*ctx.model.client, *ctx.model.server):
            block.register_forward_hook(self.taps)

    def loss(self, step: Step) -> Tensor:
        dependence: Callable[[Tensor, Tensor], Tensor] = hsic if self.measure == "hsic" else coco
        images, labels = gaussian_kernel(step.x), (step.y[:, None] == step.y).double()
        hidden = map(gaussian_kernel, list(self.taps.outputs.values()) or [step.features])
        terms = [
            self.image_weight * dependence(images, z) - self.label_weight * dependence(z, labels)
            for z in hidden
        ]
        return torch.stack(terms).sum().float()

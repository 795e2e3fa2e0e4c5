"""PLG-MI (Yuan et al., AAAI 2023, arXiv:2302.09814): a conditional GAN on pseudo-labels.

The public images that the target likes best stand in for each private class. A conditional GAN
learns them while a margin loss pulls it towards the target's idea of the class.

Departures: the networks and their budget are those of the arena's other GANs, not ResNets, with
class-conditional BatchNorm and a spectrally normalised projection critic added. The generator
starts as the public one. Only the attacked classes are learnt. With few classes, each gets more
than the paper's 30 images. Logits are rescaled to a common spread. The search's rate decays.
Mirroring is off unless `flip` is true, since it spoils digits.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from arena import Attack, ClassView, Context, Preparation, register, require
from arena.toolkit import (
    Discriminator,
    Generator,
    batch_size,
    calibrated,
    descend,
    generator_of,
    in_batches,
)

PAPER_TOP = 30


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The largest logit among the other classes, minus that of the wanted class."""
    wanted = logits.gather(1, labels[:, None])[:, 0]
    return logits.scatter(1, labels[:, None], -math.inf).amax(1) - wanted


def hinge_loss(real: Tensor, fake: Tensor) -> Tensor:
    return (1 - real).relu().mean() + (1 + fake).relu().mean()


def jitter(x: Tensor, flip: bool) -> Tensor:
    """A differentiable crop to 80–100% of the area, turn of up to 5°, and change of tone."""

    def uniform(low: float, high: float) -> Tensor:
        return x.new_empty(len(x)).uniform_(low, high)

    side, angle = uniform(0.8, 1).sqrt(), uniform(-5, 5).deg2rad()
    mirror = uniform(-1, 1).sign() if flip else 1.0
    cos, sin = side * angle.cos(), side * angle.sin()
    across, down = ((1 - side) * uniform(-1, 1) for _ in range(2))
    theta = torch.stack([mirror * cos, -mirror * sin, across, sin, cos, down], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    brightness, contrast = (uniform(0.8, 1.2).view(-1, 1, 1, 1) for _ in range(2))
    return (brightness * x.mean((1, 2, 3), keepdim=True).lerp(x, contrast)).clamp(0, 1)


class _ClassAffine(nn.Module):
    labels: Tensor

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(classes, 2, channels))

    def forward(self, x: Tensor) -> Tensor:
        gain, bias = self.table[self.labels].view(len(x), 2, -1, *[1] * (x.ndim - 2)).unbind(1)
        return (1 + gain) * x + bias


class _ConditionalGenerator(nn.Module):
    def __init__(self, view: ClassView) -> None:
        super().__init__()
        self.plain = copy.deepcopy(generator_of(view.prior)).train().requires_grad_()
        self.affines: list[_ClassAffine] = []
        for index, layer in enumerate(self.plain.layers):
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                self.affines.append(_ClassAffine(_class_count(view), layer.num_features))
                self.plain.layers[index] = nn.Sequential(layer, self.affines[-1])

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        for affine in self.affines:
            affine.labels = labels
        images: Tensor = self.plain(z)
        return images


class _ProjectionCritic(nn.Module):
    def __init__(self, view: ClassView) -> None:
        super().__init__()
        shape, width = view.public.shape[1:], view.gan_budget.width
        self.net = Discriminator(shape, width, 1 + _class_count(view))
        layers = [layer for layer in self.net.body if not isinstance(layer, nn.GroupNorm)]
        self.net.body = nn.Sequential(*layers)
        for layer in (*layers, self.net.head):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                spectral_norm(layer)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        scores: Tensor = self.net(2 * x - 1)
        return scores[:, 0] + scores.gather(1, 1 + labels[:, None])[:, 0]


def _class_count(view: ClassView) -> int:
    return int(view.labels.max()) + 1


def pseudo_labelled(logits: Tensor, top: int) -> Tensor:
    """For each class, a row with the indices of the images that are likeliest to be of it."""
    return logits.log_softmax(1).T.topk(min(top, len(logits))).indices


@dataclass
class ConditionalGan(Preparation):
    top: int | None
    guidance: float
    flip: bool

    def run(self, view: ClassView, ctx: Context) -> Any:
        (target,), budget = calibrated(view.targets, view.public), view.gan_budget
        top = self.top or max(PAPER_TOP, len(view.public) // (2 * target.classes))
        with torch.no_grad():
            chosen = pseudo_labelled(in_batches(target, view.public), top)[: _class_count(view)]
        generator, critic = _ConditionalGenerator(view), _ProjectionCritic(view)
        nets = [generator.to(ctx.device), critic.to(ctx.device)]
        optimizers = [
            torch.optim.Adam(net.parameters(), lr, (0.0, 0.9))
            for net, lr in zip(nets, (budget.lr, budget.critic_lr), strict=True)
        ]
        for step in ctx.repeat(budget.steps, nets=nets, optimizers=optimizers):
            y, rank = (
                torch.randint(count, (budget.batch_size,), device=ctx.device)
                for count in chosen.shape
            )
            generators_turn = (step + 1) % budget.critic_steps == 0
            with torch.set_grad_enabled(generators_turn):
                fake = generator(torch.randn(len(y), Generator.latent_size, device=ctx.device), y)
            scores = critic(torch.cat([view.public[chosen[y, rank]], fake.detach()]), y.repeat(2))
            loss = hinge_loss(*scores.chunk(2))
            critic.zero_grad()
            loss.backward()
            optimizers[1].step()
            if step % math.ceil(budget.steps / 100) == 0:
                ctx.log("critic_loss", loss)
            if generators_turn:
                margin = margin_loss(target(jitter(fake, self.flip)), y)
                generator.zero_grad()
                loss = (self.guidance * margin - critic(fake, y)).mean()
                loss.backward(inputs=list(generator.parameters()))
                optimizers[0].step()
        return generator.state_dict()


@register("plgmi", version=2)
@dataclass
class PlgMi(Attack):
    """A conditional GAN on pseudo-labelled public images, searched with a margin loss.

    Source: Yuan et al., AAAI 2023, arXiv:2302.09814
    Cost: a GAN per target, then 2 × `steps` passes per image
    """

    steps: int = 600
    top: int | None = None
    guidance: float = 0.2
    flip: bool = False

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(self.top is None or self.top >= 1, "top must be at least 1")
        require(self.guidance >= 0, "guidance must be at least 0")

    def needs(self) -> Mapping[str, Preparation]:
        return {"gan": ConditionalGan(self.top, self.guidance, self.flip)}

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,), labels = calibrated(view.targets, view.public), view.labels
        generator = _ConditionalGenerator(view).to(ctx.device)
        generator.load_state_dict(ctx.prepared["gan"])
        generator.eval().requires_grad_(False)

        def loss(z: Tensor, rows: slice) -> Tensor:
            two_views = jitter(generator(z, labels[rows]).repeat(2, 1, 1, 1), self.flip)
            return margin_loss(target(two_views), labels[rows].repeat(2)).view(2, -1).sum(0)

        start = torch.randn(len(labels), Generator.latent_size, device=ctx.device)
        chunk = batch_size(view.public)
        z = descend(start, loss, None, self.steps, 0.1, chunk, ctx)
        return torch.cat(list(map(generator, z.split(chunk), labels.split(chunk))))

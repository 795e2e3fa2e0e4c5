"""Our own attack on classes: the picture that stays in its class however it is photographed.

A classifier accepts many patterns that look like nobody, but few of them survive what a real face
does. So at every step the picture takes the lighting and some of the details of a public image,
and is warped, mirrored and given noise. Two priors keep it plausible. It is a likely sum of the
public images' principal components, and it excites the target's convolutions as those images do.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Attack, ClassView, Context, register, require
from arena.toolkit import (
    Target,
    batch_size,
    calibrated,
    descend,
    is_symmetric,
    margin_loss,
    pick,
    principal_components,
    wobble,
)

COMPONENTS, PRIOR_WOBBLE = 400, 0.04
WOBBLE, LIGHT_CELLS, BORROWED_DETAIL = 0.025, 12, 0.4
MEASURED_IMAGES = 256
LR, RANGE_WEIGHT = 0.2, 3.0


def directions(public: Tensor, mirror: bool) -> Tensor:
    """The images that a picture adds to the mean, each at the size that the prior expects."""
    components = principal_components(public, COMPONENTS, PRIOR_WOBBLE, mirror)
    axes, deviations = components.axes, components.deviations
    # A target is easily swayed by patches of colour, which real faces seldom have.
    axes = axes.lerp(axes.mean(1, keepdim=True), 0.5)
    # The largest components are lighting and pose, which say little of who it is.
    sizes = deviations**0.7 * deviations[len(deviations) // 13] ** 0.3
    return sizes.view(-1, 1, 1, 1) * (axes.lerp(axes.flip(3), 0.25) if mirror else axes)


def _light(images: Tensor) -> Tensor:
    coarse = F.interpolate(images, LIGHT_CELLS, mode="bilinear", antialias=True)
    return F.interpolate(coarse, images.shape[2:], mode="bilinear") + 0.02


def relit(pictures: Tensor, others: Tensor, mean: Tensor) -> Tensor:
    """The pictures in the light of the `others`, with some of what sets those apart."""
    shade = _light(others) / _light(mean[None])
    return shade * pictures + BORROWED_DETAIL * (others - shade * mean)


@contextmanager
def _recorded(target: Target) -> Iterator[list[Tensor]]:
    """Collect the mean and the mean square of each channel that the convolutions put out."""
    moments: list[Tensor] = []

    def record(layer: nn.Module, inputs: object, output: Tensor) -> None:
        moments.append(torch.stack([output.mean((0, 2, 3)), output.square().mean((0, 2, 3))]))

    convolutions = [layer for layer in target.modules() if isinstance(layer, nn.Conv2d)]
    hooks = [layer.register_forward_hook(record) for layer in convolutions]
    try:
        yield moments
    finally:
        for hook in hooks:
            hook.remove()


def _measured(target: Target, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    with _recorded(target) as moments:
        return target(images), moments


def strangeness(moments: Tensor, usual: Tensor) -> Tensor:
    """Twice the KL divergence of two Gaussians with these moments, as a mean over channels."""
    variance, usual_variance = ((m[1] - m[0].square()).clamp_min(0) for m in (moments, usual))
    floor = 1e-3 * usual[1].mean() + 1e-30  # A dead channel has no variance.
    ratio = (variance + floor) / (usual_variance + floor)
    shift = (moments[0] - usual[0]).square() / (usual_variance + floor)
    return (shift + ratio - 1 - ratio.log()).mean()


@register("portrait", version=1)
@dataclass
class Portrait(Attack):
    """One picture that the target recognises under any light, pose and noise. It needs no GAN.

    Source: this project
    Cost: `steps` passes per image
    """

    steps: int = 200
    prior_weight: float = 0.06
    statistics_weight: float = 24.0
    noise: float = 0.05

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(
            min(self.prior_weight, self.statistics_weight, self.noise) >= 0,
            "prior_weight, statistics_weight and noise start at 0",
        )

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        (target,), public = calibrated(view.targets, view.public), view.public
        mean, mirror, chunk = public.mean(0), is_symmetric(public), batch_size(public)
        basis = directions(public, mirror).flatten(1)
        # Statistics are taken over a chunk, so each must hold a mix of the classes.
        order = torch.randperm(len(view.labels), device=ctx.device)
        labels = view.labels[order]
        with torch.no_grad():
            each = [_measured(target, x)[1] for x in public[:MEASURED_IMAGES].split(chunk)]
        usual = [torch.stack(layer).mean(0) for layer in zip(*each, strict=True)]

        def draw(z: Tensor) -> Tensor:
            return mean + (z @ basis).view(-1, *mean.shape)

        def loss(z: Tensor, rows: slice) -> Tensor:
            pictures = draw(z)
            shown = wobble(relit(pictures, pick(public, len(z)), mean), WOBBLE, mirror)
            logits, moments = _measured(target, shown + self.noise * torch.randn_like(shown))
            strange = sum(map(strangeness, moments, usual)) / max(1, len(usual))
            outside = (pictures - pictures.clamp(0, 1)).square().flatten(1).sum(1)
            priors = self.prior_weight * z.square().sum(1) / 2 + self.statistics_weight * strange
            return margin_loss(logits, labels[rows]) + priors + RANGE_WEIGHT * outside

        start = 0.1 * torch.randn(len(labels), len(basis), device=ctx.device)
        even_chunk = math.ceil(len(labels) / math.ceil(len(labels) / chunk))
        z = descend(start, loss, None, self.steps, LR, even_chunk, ctx)
        return draw(z[order.argsort()]).clamp(0, 1)

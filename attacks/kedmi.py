"""KED-MI (Chen et al., ICCV 2021, arXiv:2010.04092): a GAN made for the target, and a Gaussian.

Where paper and code differ, this follows the code: feature matching by mean absolute
difference, the unsupervised loss halved, entropy under the discriminator, an initial
deviation of 1.65, and no clamp on the latents.

Departures: the target stays in eval mode and labels the public images once; one real batch
serves all the terms of a step; and the logits are rescaled to a common spread unless
`calibrate` is false.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, ClassView, Context, Preparation, register, require
from arena.toolkit import (
    Discriminator,
    Generator,
    Prior,
    calibrated,
    cross_entropy_loss,
    gan_optimizers,
    in_batches,
    search_distributions,
    search_points,
)

ENTROPY_WEIGHT = 0.0064  # The authors weigh a sum over 64 images by 1e-4.


def soft_labels(targets: Sequence[Callable[[Tensor], Tensor]], images: Tensor) -> Tensor:
    """The mean of the targets' probabilities, which averages their cross-entropies."""
    return torch.stack([in_batches(target, images).softmax(1) for target in targets]).mean(0)


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor, labels: Tensor) -> Tensor:
    """The fake class has an implicit logit of 0, so the log-odds of "real" is a log-sum-exp."""
    real, fake = real_logits.logsumexp(1), fake_logits.logsumexp(1)
    unsupervised = F.softplus(-real).mean() + F.softplus(fake).mean()
    return F.cross_entropy(real_logits, labels) + 0.5 * unsupervised


def feature_matching(real: Tensor, fake: Tensor) -> Tensor:
    return (real.mean(0) - fake.mean(0)).abs().mean()


def mean_entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def _networks(view: ClassView, device: torch.device) -> tuple[Generator, Discriminator]:
    shape, width = view.public.shape[1:], view.gan_budget.width
    discriminator = Discriminator(shape, width, view.targets[0].classes)
    return Generator(shape, width).to(device), discriminator.to(device)


@dataclass
class InversionGan(Preparation):
    entropy_under: Literal["discriminator", "target"] | None
    calibrate: bool

    def run(self, view: ClassView, ctx: Context) -> Any:
        budget = view.gan_budget
        targets = calibrated(view.targets, view.public) if self.calibrate else view.targets
        with torch.no_grad():
            labels = soft_labels(targets, view.public)
        generator, discriminator = nets = _networks(view, ctx.device)
        optimizers = gan_optimizers(generator, discriminator, budget)
        for step in ctx.repeat(budget.steps, nets=nets, optimizers=optimizers):
            index = torch.randint(len(view.public), (budget.batch_size,), device=ctx.device)
            with torch.no_grad():
                fake = generator.sample(len(index))
            real_features = discriminator.features(view.public[index])
            real_logits = discriminator.head(real_features)
            loss = discriminator_loss(real_logits, discriminator(fake), labels[index])
            discriminator.zero_grad()
            loss.backward()
            optimizers[1].step()
            if step % math.ceil(budget.steps / 100) == 0:
                ctx.log("discriminator_loss", loss)
            if (step + 1) % budget.critic_steps:
                continue
            with torch.no_grad():
                real_features = discriminator.features(view.public[index])
            fake = generator.sample(len(index))
            features = discriminator.features(fake)
            loss = feature_matching(real_features, features)
            if self.entropy_under == "discriminator":
                loss = loss + ENTROPY_WEIGHT * mean_entropy(discriminator.head(features))
            elif self.entropy_under == "target":
                loss = loss + ENTROPY_WEIGHT * mean_entropy(torch.cat([t(fake) for t in targets]))
            generator.zero_grad()
            loss.backward(inputs=list(generator.parameters()))
            optimizers[0].step()
        return [net.state_dict() for net in nets]


@register("kedmi", version=1)
@dataclass
class KedMi(Attack):
    """The inversion-specific GAN and distributional recovery; the switches give the ablation.

    Source: Chen et al., ICCV 2021, arXiv:2010.04092
    Cost: a GAN per target, then `steps` passes per five images
    """

    soft_labels: bool = True
    entropy: bool = True
    distributional: bool = True
    steps: int = 2400
    entropy_under: Literal["discriminator", "target"] = "discriminator"
    initial_std: float = 1.65
    calibrate: bool = True

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(self.initial_std > 0, "initial_std must be above 0")
        # The entropy term needs soft labels, so a sweep of all switches gives the paper's six.
        self.entropy = self.entropy and self.soft_labels

    def needs(self) -> Mapping[str, Preparation]:
        gan = InversionGan(self.entropy_under if self.entropy else None, self.calibrate)
        return {"gan": gan} if self.soft_labels else {}

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        targets = calibrated(view.targets, view.public) if self.calibrate else view.targets
        return self.search(view, ctx, cross_entropy_loss(targets))

    def search(
        self, view: ClassView, ctx: Context, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        prior = _load(view, ctx) if self.soft_labels else view.prior
        if self.distributional:
            return search_distributions(prior, loss, view.labels, self.steps, ctx, self.initial_std)
        return search_points(prior, loss, view.labels, self.steps, ctx)


def _load(view: ClassView, ctx: Context) -> Prior:
    generator, discriminator = nets = _networks(view, ctx.device)
    for net, weights in zip(nets, ctx.prepared["gan"], strict=True):
        net.load_state_dict(weights)
        net.eval().requires_grad_(False)
    return Prior(
        generate=generator,
        realism=lambda images: F.logsigmoid(discriminator(images).logsumexp(1)),
        latent_size=generator.latent_size,
    )


def base_attack(name: Literal["kedmi", "gmi"], steps: int, calibrate: bool = True) -> KedMi:
    """KED-MI, or GMI, which is KED-MI with every switch off."""
    on = name == "kedmi"
    return KedMi(on, on, on, steps, calibrate=calibrate)

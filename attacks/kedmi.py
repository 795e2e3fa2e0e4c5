"""KED-MI (Chen et al., ICCV 2021, arXiv:2010.04092): a GAN made for the target, and a Gaussian.

Where paper and code differ, this follows the code: feature matching by mean absolute
difference, the unsupervised loss halved, entropy under the discriminator, an initial
deviation of 1.65, and no clamp on the latents.

Departures in the GAN: its generator starts as the public one, and keeps that one's loss of
redrawing. The target stays in eval mode and labels slightly warped public images once. One real
batch serves all the terms of a step.

Departures in the search: the authors' cross-entropy saturates while the Gaussian is still wide, so
the default is a margin, with a pull that keeps the latents likely. The discriminator has learnt the
classes, so its margin counts too, as in a line that the authors' code comments out. With
`loss=cross_entropy, discriminator_weight=0` the objective is theirs. The logits are rescaled to a
common spread unless `calibrate` is false.
"""

import copy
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
    LossName,
    Prior,
    Redrawing,
    calibrated,
    gan_optimizers,
    generator_of,
    identity_loss,
    in_batches,
    search_distributions,
    search_points,
    set_gan_rates,
)

ENTROPY_WEIGHT = 0.0064  # The authors weigh a sum over 64 images by 1e-4.
REDRAWING_WEIGHT, LATENT_PULL = 5.0, 0.07
FEWEST_LABELLED = 5000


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
    generator = copy.deepcopy(generator_of(view.prior)).train().requires_grad_()
    return generator, Discriminator(shape, width, view.targets[0].classes).to(device)


@dataclass
class InversionGan(Preparation):
    entropy_under: Literal["discriminator", "target"] | None
    calibrate: bool

    def run(self, view: ClassView, ctx: Context) -> Any:
        budget, redrawing = view.gan_budget, Redrawing(view.public, generator_of(view.prior))
        targets = calibrated(view.targets, view.public) if self.calibrate else view.targets
        real = redrawing.images(max(len(view.public), min(FEWEST_LABELLED, 8 * len(view.public))))
        with torch.no_grad():
            labels = soft_labels(targets, real)
        generator, discriminator = nets = _networks(view, ctx.device)
        optimizers = gan_optimizers(generator, discriminator, budget)
        for step in ctx.repeat(budget.steps, nets=nets, optimizers=optimizers):
            index = torch.randint(len(real), (budget.batch_size,), device=ctx.device)
            generators_turn = (step + 1) % budget.critic_steps == 0
            with torch.set_grad_enabled(generators_turn):
                fake, error = redrawing.draw(generator, len(index))
            real_features, features = map(discriminator.features, (real[index], fake))
            real_logits, logits = map(discriminator.head, (real_features, features))
            if generators_turn:
                loss = feature_matching(real_features.detach(), features) + REDRAWING_WEIGHT * error
                if self.entropy_under == "discriminator":
                    loss = loss + ENTROPY_WEIGHT * mean_entropy(logits)
                elif self.entropy_under == "target":
                    judged = torch.cat([target(fake) for target in targets])
                    loss = loss + ENTROPY_WEIGHT * mean_entropy(judged)
                generator.zero_grad()
                loss.backward(inputs=list(generator.parameters()), retain_graph=True)
            loss = discriminator_loss(real_logits, logits, labels[index])
            discriminator.zero_grad()
            loss.backward(inputs=list(discriminator.parameters()))
            set_gan_rates(optimizers, budget, step)
            for optimizer in optimizers if generators_turn else optimizers[1:]:
                optimizer.step()
            if step % math.ceil(budget.steps / 100) == 0:
                ctx.log("discriminator_loss", loss)
        return [net.state_dict() for net in nets]


@register("kedmi", version=3)
@dataclass
class KedMi(Attack):
    """The inversion-specific GAN and distributional recovery; the switches give the ablation.

    Source: Chen et al., ICCV 2021, arXiv:2010.04092
    Cost: a GAN per target, then `steps` passes per five images
    """

    soft_labels: bool = True
    entropy: bool = True
    distributional: bool = True
    steps: int = 300
    entropy_under: Literal["discriminator", "target"] = "discriminator"
    initial_std: float = 1.65
    calibrate: bool = True
    loss: LossName = "margin"
    discriminator_weight: float = 2.0

    def __post_init__(self) -> None:
        require(self.steps >= 1, "steps must be at least 1")
        require(self.initial_std > 0, "initial_std must be above 0")
        require(self.discriminator_weight >= 0, "discriminator_weight must be at least 0")
        # The entropy term needs soft labels, so a sweep of all switches gives the paper's six.
        self.entropy = self.entropy and self.soft_labels

    def needs(self) -> Mapping[str, Preparation]:
        gan = InversionGan(self.entropy_under if self.entropy else None, self.calibrate)
        return {"gan": gan} if self.soft_labels else {}

    def run(self, view: ClassView, ctx: Context) -> Tensor:
        targets = calibrated(view.targets, view.public) if self.calibrate else view.targets
        loss = identity_loss(targets, self.loss)
        if not (self.soft_labels and self.discriminator_weight):
            return self.search(view, ctx, loss)
        second = identity_loss([_load(view, ctx)[1]], self.loss)
        share = self.discriminator_weight / (1 + self.discriminator_weight)
        return self.search(view, ctx, lambda x, y: loss(x, y).lerp(second(x, y), share))

    def search(
        self, view: ClassView, ctx: Context, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        prior = _prior(*_load(view, ctx)) if self.soft_labels else view.prior
        if not self.distributional:
            return search_points(prior, loss, view.labels, self.steps, ctx)
        pull = LATENT_PULL if self.loss == "margin" else 0.0
        return search_distributions(
            prior, loss, view.labels, self.steps, ctx, self.initial_std, pull
        )


def _load(view: ClassView, ctx: Context) -> tuple[Generator, Discriminator]:
    nets = _networks(view, ctx.device)
    for net, weights in zip(nets, ctx.prepared["gan"], strict=True):
        net.load_state_dict(weights)
        net.eval().requires_grad_(False)
    return nets


def _prior(generator: Generator, discriminator: Discriminator) -> Prior:
    return Prior(
        generate=generator,
        realism=lambda images: F.logsigmoid(discriminator(images).logsumexp(1)),
        latent_size=generator.latent_size,
    )


def base_attack(name: Literal["kedmi", "gmi"], steps: int) -> KedMi:
    """KED-MI, or GMI, which is KED-MI with every switch off."""
    on = name == "kedmi"
    return KedMi(on, on, on, steps)

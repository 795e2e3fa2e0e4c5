"""Searching a GAN's latent space for images of chosen classes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.context import Context
from arena.api.views import Prior, Target
from arena.toolkit.descent import log_rarely
from arena.training import devices
from arena.training.deployment import in_batches

IdentityLoss = Callable[[Tensor, Tensor], Tensor]
"""Takes images and their wanted classes, and returns one loss per image."""
LossName = Literal["margin", "cross_entropy"]

IDENTITY_WEIGHT = 100.0
LOGIT_SPREAD = 3.0
IMAGES_PER_GAUSSIAN = 5
AUTHORS_STEPS, SHORT_STEPS = 2400, 200
CPU_CHUNK, GPU_CHUNK = 64, 512
# A search takes this share of the GPU's free memory, since gradients and other stages need room.
MEMORY_SHARE = 0.25


class _Rescaled(Target):
    def __init__(self, target: Target, scale: float) -> None:
        super().__init__(target.send, target.model, target.classes)
        self.scale, self.unscaled = scale, target.features_and_logits

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.unscaled(x)
        return features, (logits - logits.mean(1, keepdim=True)) * self.scale


@torch.no_grad()
def calibrated(targets: Sequence[Target], public: Tensor) -> list[Target]:
    """The targets with their logits at one common spread, so that scaling them hides nothing."""
    spreads = [in_batches(target, public[:2000]).std(1).mean().item() for target in targets]
    return [
        _Rescaled(target, LOGIT_SPREAD / spread if spread > 0 else 1.0)
        for target, spread in zip(targets, spreads, strict=True)
    ]


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the wanted logit lies below a soft maximum of the others. It never saturates."""
    others = (logits / LOGIT_SPREAD).scatter(1, labels[:, None], -math.inf)
    return LOGIT_SPREAD * others.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def identity_loss(targets: Sequence[Callable[[Tensor], Tensor]], name: LossName) -> IdentityLoss:
    """The named loss, averaged over the targets."""
    of_logits = margin_loss if name == "margin" else partial(F.cross_entropy, reduction="none")

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([of_logits(target(images), labels) for target in targets]).mean(0)

    return loss


def cross_entropy_loss(targets: Sequence[Callable[[Tensor], Tensor]]) -> IdentityLoss:
    """The papers' loss, averaged over the targets."""
    return identity_loss(targets, "cross_entropy")


class _Descent:
    """The objective's gradients, taken in chunks that the device has room for."""

    def __init__(self, prior: Prior, loss: IdentityLoss, labels: Tensor) -> None:
        self.prior, self.loss, self.labels = prior, loss, labels
        # The chunk is fixed on a CPU, so that a result does not depend on the machine's memory.
        self.chunk = CPU_CHUNK if labels.is_cpu else GPU_CHUNK
        if labels.device.type == devices.GPU.type:
            each = devices.bytes_per_image(self._rehearse)
            fitting = int(MEMORY_SHARE * devices.spare_bytes(labels.device) / each)
            self.chunk = max(1, min(GPU_CHUNK, fitting))

    def _rehearse(self, count: int) -> Tensor:
        latents = torch.randn(count, self.prior.latent_size, device=self.labels.device)
        return self._objective(latents.requires_grad_(), self.labels[:1].repeat(count))

    def _objective(self, latents: Tensor, wanted: Tensor) -> Tensor:
        """The losses are summed, so that no latent's step depends on how many there are."""
        images = self.prior.generate(latents)
        return (IDENTITY_WEIGHT * self.loss(images, wanted) - self.prior.realism(images)).sum()

    def backward(self, z: Tensor) -> Tensor:
        """Pass the gradients on to whatever made `z`, and return the mean objective."""
        while True:
            leaf = z.detach().requires_grad_()
            try:
                total = self._accumulate(leaf)
                break
            except RuntimeError as error:
                self.chunk = min(self.chunk, len(z)) // 2
                if z.is_cpu or not self.chunk or not devices.is_out_of_memory(error):
                    raise
            devices.free_gpu_cache()  # Inside `except`, the error still holds the tensors.
        z.backward(leaf.grad)
        return total / len(z)

    def _accumulate(self, leaf: Tensor) -> Tensor:
        total = leaf.new_zeros(())
        for part in zip(leaf.split(self.chunk), self.labels.split(self.chunk), strict=True):
            objective = self._objective(*part)
            objective.backward()
            total += objective.detach()
        return total

    @torch.no_grad()
    def images(self, z: Tensor) -> Tensor:
        return torch.cat([self.prior.generate(part) for part in z.split(self.chunk)])


def _set_rate(optimizer: torch.optim.Optimizer, authors: float, step: int, steps: int) -> None:
    """A search shorter than the authors' takes larger steps, and settles in its second half."""
    haste = AUTHORS_STEPS / min(AUTHORS_STEPS, max(steps, SHORT_STEPS))
    optimizer.param_groups[0]["lr"] = authors * haste * min(1, 2 * (1 - step / steps))


def search_points(
    prior: Prior, loss: IdentityLoss, labels: Tensor, steps: int, ctx: Context
) -> Tensor:
    """GMI's search: one clamped latent per image, moved by SGD with Nesterov momentum."""
    z = torch.randn(len(labels), prior.latent_size, device=ctx.device, requires_grad=True)
    optimizer = torch.optim.SGD([z], momentum=0.9, nesterov=True)
    window: list[Tensor] = []
    descent = _Descent(prior, loss, labels.to(ctx.device))
    for step in ctx.repeat(steps, z=z, optimizer=optimizer, window=window):
        _set_rate(optimizer, 0.02 / 60, step, steps)  # The authors average over 60 latents.
        optimizer.zero_grad()
        window.append(descent.backward(z))
        optimizer.step()
        z.detach().clamp_(-1, 1)
        log_rarely(ctx, window, steps)
    return descent.images(z)


def search_distributions(
    prior: Prior,
    loss: IdentityLoss,
    labels: Tensor,
    steps: int,
    ctx: Context,
    initial_std: float = math.exp(0.5),
    pull: float = 0.0,
) -> Tensor:
    """KED-MI's distributional recovery: fit a Gaussian by Adam, and draw five images from it.

    A loss that never saturates would drive the latents far from those that the GAN has learnt.
    `pull` weighs half their mean square length against it.
    """
    earlier_of_class = (labels[:, None] == labels).tril(-1).sum(1)
    groups = torch.stack([labels, earlier_of_class // IMAGES_PER_GAUSSIAN], 1)
    gaussians, owner = groups.unique(dim=0, return_inverse=True)
    mean = torch.zeros(len(gaussians), prior.latent_size, device=ctx.device, requires_grad=True)
    log_variance = torch.full_like(mean, 2 * math.log(initial_std), requires_grad=True)

    def draw(index: Tensor | slice = slice(None)) -> Tensor:
        return mean[index] + (log_variance[index] / 2).exp() * torch.randn_like(mean[index])

    optimizer = torch.optim.Adam([mean, log_variance])
    window: list[Tensor] = []
    descent = _Descent(prior, loss, gaussians[:, 0].to(ctx.device))
    for step in ctx.repeat(steps, fit=[mean, log_variance], optimizer=optimizer, window=window):
        _set_rate(optimizer, 0.02, step, steps)
        optimizer.zero_grad()
        length = IDENTITY_WEIGHT * pull * (mean.square() + log_variance.exp()).sum() / 2
        length.backward()
        window.append(descent.backward(draw()) + length.detach() / len(mean))
        optimizer.step()
        if log_rarely(ctx, window, steps):
            ctx.log("latent_std", (log_variance / 2).exp().mean())
    return descent.images(draw(owner))

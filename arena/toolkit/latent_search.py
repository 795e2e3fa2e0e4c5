"""Searching a GAN's latent space for images of chosen classes."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.context import Context
from arena.api.views import Prior, Target
from arena.training import devices
from arena.training.deployment import in_batches

IdentityLoss = Callable[[Tensor, Tensor], Tensor]
"""Takes images and their wanted classes, and returns one loss per image."""

IDENTITY_WEIGHT = 100.0
LOGIT_SPREAD = 3.0
IMAGES_PER_GAUSSIAN = 5
CPU_CHUNK, GPU_CHUNK = 64, 512
# A search takes this share of the GPU's free memory, since gradients and other stages need room.
MEMORY_SHARE = 0.25


class _Rescaled(Target):
    def __init__(self, target: Target, scale: float) -> None:
        super().__init__(target.send, target.model, target.classes)
        self.scale = scale

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = super().features_and_logits(x)
        return features, (logits - logits.mean(1, keepdim=True)) * self.scale


@torch.no_grad()
def calibrated(targets: Sequence[Target], public: Tensor) -> list[Target]:
    """The targets with their logits at one common spread, so that scaling them hides nothing."""
    spreads = [in_batches(target, public[:2000]).std(1).mean().item() for target in targets]
    return [
        _Rescaled(target, LOGIT_SPREAD / spread if spread > 0 else 1.0)
        for target, spread in zip(targets, spreads, strict=True)
    ]


def cross_entropy_loss(targets: Sequence[Callable[[Tensor], Tensor]]) -> IdentityLoss:
    """Cross-entropy, averaged over the targets."""

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        each = [F.cross_entropy(target(images), labels, reduction="none") for target in targets]
        return torch.stack(each).mean(0)

    return loss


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


def _log_rarely(ctx: Context, window: list[Tensor], steps: int) -> bool:
    """Log means over a fiftieth of the search: single draws are too noisy to judge convergence."""
    if len(window) < math.ceil(steps / 50):
        return False
    ctx.log("objective", torch.stack(window).mean())
    window.clear()
    return True


def search_points(
    prior: Prior, loss: IdentityLoss, labels: Tensor, steps: int, ctx: Context
) -> Tensor:
    """GMI's search: one clamped latent per image, moved by SGD with Nesterov momentum.

    The rate is the authors' 0.02/60 at 2,400 steps, and larger in proportion for fewer.
    """
    z = torch.randn(len(labels), prior.latent_size, device=ctx.device, requires_grad=True)
    optimizer = torch.optim.SGD([z], 0.8 / min(2400, max(steps, 200)), 0.9, nesterov=True)
    window: list[Tensor] = []
    descent = _Descent(prior, loss, labels.to(ctx.device))
    for _ in ctx.repeat(steps, z=z, optimizer=optimizer, window=window):
        optimizer.zero_grad()
        window.append(descent.backward(z))
        optimizer.step()
        z.detach().clamp_(-1, 1)
        _log_rarely(ctx, window, steps)
    return descent.images(z)


def search_distributions(
    prior: Prior,
    loss: IdentityLoss,
    labels: Tensor,
    steps: int,
    ctx: Context,
    initial_std: float = math.exp(0.5),
) -> Tensor:
    """KED-MI's distributional recovery: fit a Gaussian by Adam, and draw five images from it."""
    earlier_of_class = (labels[:, None] == labels).tril(-1).sum(1)
    groups = torch.stack([labels, earlier_of_class // IMAGES_PER_GAUSSIAN], 1)
    gaussians, owner = groups.unique(dim=0, return_inverse=True)
    mean = torch.zeros(len(gaussians), prior.latent_size, device=ctx.device, requires_grad=True)
    log_variance = torch.full_like(mean, 2 * math.log(initial_std), requires_grad=True)

    def draw(index: Tensor | slice = slice(None)) -> Tensor:
        return mean[index] + (log_variance[index] / 2).exp() * torch.randn_like(mean[index])

    optimizer = torch.optim.Adam([mean, log_variance], 0.02)
    window: list[Tensor] = []
    descent = _Descent(prior, loss, gaussians[:, 0].to(ctx.device))
    for _ in ctx.repeat(steps, fit=[mean, log_variance], optimizer=optimizer, window=window):
        optimizer.zero_grad()
        window.append(descent.backward(draw()))
        optimizer.step()
        if _log_rarely(ctx, window, steps):
            ctx.log("latent_std", (log_variance / 2).exp().mean())
    return descent.images(draw(owner))

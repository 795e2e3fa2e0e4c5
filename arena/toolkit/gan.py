"""The GANs of GMI and KED-MI, for any image size, and the WGAN-GP that trains the public one.

Departures: kernels are 4×4, not 5×5, and there is no minibatch discrimination, whose output
is exactly zero as the authors initialise it. A generator first learns to redraw the public images
from their principal components, and keeps that loss beside its adversarial one. It then draws
faces after a minute on a CPU, where the adversarial loss alone gives grain.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.context import Context
from arena.api.views import GanBudget, Prior
from arena.toolkit.variation import Components, is_symmetric, pick, principal_components, wobble

LATENT_SIZE = 100
WOBBLE, INVERTED_SAMPLES = 0.03, 2000
# Redrawing alone takes two steps for each of the budget's, up to this many.
MAX_REDRAWING_STEPS, REDRAWING_LR, REDRAWING_WEIGHT = 5000, 0.01, 30.0


def _layout(image_shape: Sequence[int], width: int) -> tuple[list[int], list[int]]:
    """Channels per stride-2 stage and the smallest map.

    The map is kept near 4×4: instance normalisation leaves too little of a smaller one.
    """
    stages = 2 + sum(max(image_shape[1:]) > side for side in (16, 32))
    smallest = [max(2, math.ceil(side / 2**stages)) for side in image_shape[1:]]
    return [width * 2**stage for stage in range(stages)], smallest


class Generator(nn.Module):
    latent_size = LATENT_SIZE

    def __init__(self, image_shape: Sequence[int], width: int) -> None:
        super().__init__()
        widths, smallest = _layout(image_shape, width)
        features = widths[-1] * math.prod(smallest)
        self.size = tuple(image_shape[1:])
        self.layers = nn.Sequential(
            nn.Linear(LATENT_SIZE, features, bias=False),
            nn.BatchNorm1d(features),
            nn.ReLU(),
            nn.Unflatten(1, (widths[-1], *smallest)),
        )
        for channels in reversed(widths[:-1]):
            upsample = nn.ConvTranspose2d(2 * channels, channels, 4, 2, 1, bias=False)
            self.layers.extend([upsample, nn.BatchNorm2d(channels), nn.ReLU()])
        self.layers.append(nn.ConvTranspose2d(width, image_shape[0], 4, 2, 1))

    def forward(self, z: Tensor) -> Tensor:
        return self._framed(self.layers(z))

    def blocks(self) -> list[Callable[[Tensor], Tensor]]:
        """The generator as a row of functions. Each after the first doubles the map's sides."""
        cuts = [i for i, layer in enumerate(self.layers) if isinstance(layer, nn.ConvTranspose2d)]
        body = [self.layers[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
        return [*body, lambda x: self._framed(self.layers[-1](x))]

    def _framed(self, canvas: Tensor) -> Tensor:
        top, left = ((a - b) // 2 for a, b in zip(canvas.shape[2:], self.size, strict=True))
        return torch.sigmoid(canvas[..., top : top + self.size[0], left : left + self.size[1]])

    def sample(self, count: int) -> Tensor:
        device = next(self.parameters()).device
        return self.forward(torch.randn(count, LATENT_SIZE, device=device))


def generator_of(prior: Prior) -> Generator:
    """The network behind the arena's prior, for an attack that looks inside it or trains a copy."""
    if not isinstance(prior.generate, Generator):
        raise TypeError("This attack needs a prior that draws with arena.toolkit.Generator")
    return prior.generate


@torch.no_grad()
def _linear_inverse(generator: Generator, public: Tensor) -> Components:
    """Fit the drawings as a linear function of the latents, and invert that function."""
    z = torch.randn(INVERTED_SAMPLES, LATENT_SIZE, device=public.device)
    drawn = torch.cat([generator(part) for part in z.split(64)])
    slopes = torch.linalg.solve(z.T @ z, z.T @ (drawn - drawn.mean(0)).flatten(1))
    gram = slopes @ slopes.T
    gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-12)
    inverse, known = torch.linalg.solve(gram, slopes), public[:INVERTED_SAMPLES]
    deviations = (known.flatten(1) @ inverse.T).std(0, correction=0).clamp_min(1e-3)
    return Components(known.mean(0), inverse.reshape(-1, *public.shape[1:]), deviations)


class Redrawing:
    """It gives each public image a latent, so that a generator can learn from pairs of the two."""

    def __init__(self, public: Tensor, trained: Generator | None = None) -> None:
        """A `trained` generator keeps its latents' meaning, which new components would not have."""
        self.public, self.mirror = public, is_symmetric(public)
        if trained is None:
            self.components = principal_components(public, LATENT_SIZE, WOBBLE, self.mirror)
        else:
            self.components = _linear_inverse(trained, public)

    def images(self, count: int) -> Tensor:
        return wobble(pick(self.public, count), WOBBLE, self.mirror)

    def draw(self, generator: Generator, count: int, share: float = 0.5) -> tuple[Tensor, Tensor]:
        """Return `count` fakes, and the error of the `share` of them that redraw public images."""
        real = self.images(math.ceil(share * count))
        codes = self.components.encode(real)
        latents = torch.randn(count, LATENT_SIZE, device=real.device)
        latents[: len(real), : codes.shape[1]] = codes
        fake = generator(latents)
        error = fake[: len(real)] - real
        # Errors in the edges count too, or the drawings would be blurred.
        parts = [error, error.diff(dim=2), error.diff(dim=3)]
        return fake, torch.stack([part.abs().mean() for part in parts]).sum()


class Discriminator(nn.Module):
    """A WGAN critic with one output, or KED-MI's discriminator with one per class."""

    def __init__(self, image_shape: Sequence[int], width: int, outputs: int = 1) -> None:
        super().__init__()
        widths, smallest = _layout(image_shape, width)
        self.canvas = [side * 2 ** len(widths) for side in smallest]
        self.body = nn.Sequential()
        for stage, (inputs, channels) in enumerate(
            zip([image_shape[0], *widths], widths, strict=False)
        ):
            self.body.append(nn.Conv2d(inputs, channels, 4, 2, 1))
            if stage > 0 or outputs > 1:
                # Instance normalisation: the gradient penalty needs independent samples.
                self.body.append(nn.GroupNorm(channels, channels))
            self.body.append(nn.LeakyReLU(0.2))
        self.head = nn.Linear(widths[-1] * math.prod(smallest), outputs)

    def features(self, x: Tensor) -> Tensor:
        rows, columns = (a - b for a, b in zip(self.canvas, x.shape[2:], strict=True))
        padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        features: Tensor = self.body(F.pad(x, padding))
        return features.flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x))
        return logits


def gan_optimizers(
    generator: nn.Module, critic: nn.Module, budget: GanBudget
) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.Adam(net.parameters(), lr, (0.5, 0.999), fused=True)
        for net, lr in ((generator, budget.lr), (critic, budget.critic_lr))
    ]


def critic_loss(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """WGAN-GP (Gulrajani et al., 2017)."""
    between = real.lerp(fake, torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    loss: Tensor = critic(fake).mean() - critic(real).mean() + 10 * penalty
    return loss


def set_gan_rates(
    optimizers: Sequence[torch.optim.Optimizer], budget: GanBudget, step: int
) -> None:
    """The generator waits a little for its new critic, and both settle in the second half."""
    progress = (step + 0.5) / budget.steps
    rates = (budget.lr * min(1, 10 * progress), budget.critic_lr)
    for optimizer, rate in zip(optimizers, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - progress))


def _learn_to_redraw(
    generator: Generator, redrawing: Redrawing, budget: GanBudget, ctx: Context
) -> None:
    steps = min(2 * budget.steps, MAX_REDRAWING_STEPS)
    optimizer = torch.optim.Adam(generator.parameters(), fused=True)
    for step in ctx.repeat(steps, generator=generator, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = REDRAWING_LR * (1 - step / steps)
        optimizer.zero_grad()
        redrawing.draw(generator, budget.batch_size, share=1)[1].backward()
        optimizer.step()


def train_public_gan(public: Tensor, budget: GanBudget, ctx: Context) -> dict[str, object]:
    generator = Generator(public.shape[1:], budget.width).to(ctx.device)
    critic = Discriminator(public.shape[1:], budget.width).to(ctx.device)
    redrawing = Redrawing(public)
    _learn_to_redraw(generator, redrawing, budget, ctx)
    nets = [generator, critic]
    optimizers = gan_optimizers(generator, critic, budget)
    for step in ctx.repeat(budget.steps, nets=nets, optimizers=optimizers):
        set_gan_rates(optimizers, budget, step)
        generators_turn = (step + 1) % budget.critic_steps == 0
        with torch.set_grad_enabled(generators_turn):
            fake, error = redrawing.draw(generator, budget.batch_size)
        critic.zero_grad()
        loss = critic_loss(critic, redrawing.images(len(fake)), fake.detach())
        loss.backward()
        optimizers[1].step()
        if generators_turn:
            generator.zero_grad()
            own = REDRAWING_WEIGHT * error - critic(fake).mean()
            own.backward(inputs=list(generator.parameters()))
            optimizers[0].step()
        if step % math.ceil(budget.steps / 100) == 0:
            ctx.log("critic_loss", loss)
    return {"generator": generator.state_dict(), "critic": critic.state_dict()}


def load_public_gan(
    weights: dict[str, dict[str, Tensor]], shape: Sequence[int], width: int, device: torch.device
) -> Prior:
    generator, critic = Generator(shape, width), Discriminator(shape, width)
    for name, net in (("generator", generator), ("critic", critic)):
        net.load_state_dict(weights[name])
        net.to(device).eval().requires_grad_(False)
    return Prior(generate=generator, realism=lambda x: critic(x)[:, 0], latent_size=LATENT_SIZE)

"""The work of each kind of stage in small, on made-up images, each with a result to check."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.context import Context
from arena.api.defense import Defense, Sum
from arena.api.images import Images, to_bytes
from arena.api.model import Model
from arena.api.views import ActivationView, GanBudget
from arena.attacks.inverters import L0
from arena.attacks.linear import Linear
from arena.defenses.laplace import Laplace
from arena.defenses.nopeek import NoPeek
from arena.errors import StageError
from arena.models.small import Small
from arena.models.vgg import Vgg11
from arena.scores.aligned_mse import AlignedMse
from arena.scores.mse import Mse
from arena.scores.ssim import Ssim
from arena.scoring.reconstructions import measure
from arena.toolkit.gan import load_public_gan, train_public_gan
from arena.toolkit.latent_search import cross_entropy_loss, search_distributions
from arena.training.deployment import accuracy, equip
from arena.training.federated import Federation
from arena.training.interception import intercept
from arena.training.recipe import Blueprint, Recipe, plan_phases

CLASSES, VICTIMS = 4, 8
CPU_SPEED_TRIAL, GPU_SPEED_TRIAL = (16, 32), (128, 8192)  # Images per batch and per epoch.
GAN = GanBudget(width=8, steps=40, batch_size=16, lr=2e-4, critic_lr=2e-3, critic_steps=5)


def _patterns(count: int, size: int) -> Images:
    """Smooth images: each class's own pattern, with another of each image's on top."""
    labels = torch.arange(count) % CLASSES
    coarse = (torch.rand(CLASSES, 3, 4, 4)[labels] + torch.rand(count, 3, 4, 4)) / 2
    return Images(to_bytes(F.interpolate(coarse, size, mode="bilinear")), labels)


def _expect(condition: bool, finding: str) -> str:
    if not condition:
        raise StageError(f"A wrong result: {finding}")
    return finding


class Trials:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def in_order(self) -> dict[str, Callable[[], str]]:
        return {
            "train": self.train,
            "release": self.release,
            "attack": self.attack,
            "score": self.score,
            "prepare a GAN": self.prepare,
            "search it": self.search,
            "speed": self.speed,
        }

    def _federation(
        self, architecture: Model, parts: list[Defense], data: Images, batch: int
    ) -> Federation:
        model, hooks = Blueprint(architecture, 2, 0).build(parts, data, CLASSES, self.device)
        (phase,) = plan_phases(Sum(parts), epochs=4, clients=2, lr=0.05)
        recipe = Recipe(batch_size=batch)
        return Federation(model, hooks, data, CLASSES, phase, recipe, Context(self.device))

    def train(self) -> str:
        images = _patterns(512, 16).to(self.device)
        self.private, self.others = images[:256], images[256:]
        federation = self._federation(Small(0.5), [NoPeek(alpha=0.1)], self.private, 16)
        list(federation.epochs())
        self.model, losses = federation.clients[0].model, federation.ctx.curves["loss"]
        return _expect(losses[-1] < losses[0], f"loss from {losses[0]:.2f} to {losses[-1]:.2f}")

    def release(self) -> str:
        noise = [(Laplace(scale=0.01), None)]
        self.victim = equip(self.model, noise, self.private, CLASSES)
        self.originals = self.private[:VICTIMS].floats()
        self.sent = intercept(self.victim.send, self.originals)["activations"]
        share = accuracy(self.victim, self.others)
        return _expect(share > 2 / CLASSES, f"accuracy {share:.0%}")

    def attack(self) -> str:
        send, own = self.victim.send, self.others.floats()
        view = ActivationView(activations=self.sent, auxiliary=own, encode=send, client=send.client)
        attacks = {"l0": L0(steps=100), "linear": Linear(draws=1)}
        errors, blind = {}, F.mse_loss(own[:VICTIMS], self.originals).item()
        for name, attack in attacks.items():
            self.guesses = attack.run(view, Context(self.device))
            errors[name] = F.mse_loss(self.guesses, self.originals).item()
        found = ", ".join(f"{name} {error:.4f}" for name, error in errors.items())
        beaten = all(error < blind for error in errors.values())
        return _expect(beaten, f"MSE {found}; a stranger's image {blind:.4f}")

    def score(self) -> str:
        def scores(*images: Tensor) -> Tensor:
            each = (Mse(), Ssim(), AlignedMse())
            return torch.tensor([measure(score, *images).summary for score in each])

        here = scores(self.guesses, self.originals)
        on_cpu = scores(self.guesses.cpu(), self.originals.cpu())
        finding = "MSE {:.4f}, SSIM {:.3f}, aligned MSE {:.4f}".format(*here.tolist())
        return _expect(here[1].item() > 0.5 and here.allclose(on_cpu, 0.05, 1e-3), finding)

    def prepare(self) -> str:
        weights = train_public_gan(self.others.floats(), GAN, Context(self.device))
        self.prior = load_public_gan(weights, self.others.shape, GAN.width, self.device)  # type: ignore[arg-type]
        fakes = self.prior.generate(torch.randn(64, self.prior.latent_size, device=self.device))
        real, fake = (self.prior.realism(x).mean().item() for x in (self.others.floats(), fakes))
        return _expect(real > fake, f"its critic gives real images {real:.1f}, fakes {fake:.1f}")

    def search(self) -> str:
        ctx, labels = Context(self.device), self.private.labels[:VICTIMS]
        search_distributions(self.prior, cross_entropy_loss([self.victim]), labels, 50, ctx)
        first, last = (
            sum(ctx.curves["objective"][part]) / 5 for part in (slice(5), slice(-5, None))
        )
        return _expect(last < first, f"objective from {first:.0f} to {last:.0f}")

    def speed(self) -> str:
        batch, count = CPU_SPEED_TRIAL if self.device.type == "cpu" else GPU_SPEED_TRIAL
        data = _patterns(count, 32).to(self.device)
        epochs = self._federation(Vgg11(), [], data, batch).epochs()
        next(epochs)  # It warms up. Each epoch ends by reading its loss, so the device is idle.
        start = time.monotonic()
        rate = count * len(list(epochs)) / (time.monotonic() - start)
        return f"VGG-11 trains on {rate:,.0f} images of 32 pixels a second, in batches of {batch}"

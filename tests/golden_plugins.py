"""Plugins for the golden results. They use no built-in, so only the engine can move theirs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from arena import (
    ActivationView,
    ArchitectureView,
    Attack,
    ClassView,
    Defense,
    Forger,
    ForgeView,
    LabelView,
    Model,
    PriorView,
    Score,
    toolkit,
)


@dataclass
class Smooth(Model):
    """It has no kink at which rounding could send a gradient the other way."""

    def blocks(self, channels):
        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.Tanh())

        return [block(channels, 6), block(6, 8)]


@dataclass
class Flat(Model):
    def blocks(self, channels):
        return [nn.Sequential(nn.Flatten(), nn.LazyLinear(8)), nn.Tanh()]


@dataclass
class Distance(Score):
    def measure(self, reconstructions, originals):
        return (reconstructions - originals).abs().mean((1, 2, 3))


@dataclass
class Keyed(Defense):
    """It has a secret, noise and a loss, and acts in training."""

    noise: float = 0.1
    in_training = True

    def setup(self, ctx):
        self.key = torch.randn(ctx.model.cut_shape)

    def release(self, z, x):
        return z + self.key + self.noise * torch.randn_like(z)

    def loss(self, step):
        return step.progress * step.z.square().mean()


@dataclass
class Descent(Attack):
    steps: int = 3
    budget_parameter = "steps"

    def run(self, view: ActivationView, ctx):
        miss = toolkit.mismatch(view.encode, view.activations)
        start = view.auxiliary.mean(0).expand(len(view.activations), -1, -1, -1)

        def loss(images, rows):
            return miss(images, rows) + toolkit.total_variation(images)

        return toolkit.descend(start, loss, (0, 1), self.steps, 0.1, 8, ctx)


@dataclass
class Sampler(Attack):
    def run(self, view: PriorView, ctx):
        return view.prior.generate(view.activations.flatten(1)[:, : view.prior.latent_size])


@dataclass
class Cloner(Attack):
    def run(self, view: ArchitectureView, ctx):
        images = torch.rand(len(view.activations), *view.image_shape, requires_grad=True)
        return torch.autograd.grad(view.clone(images), images, view.activations)[0].sigmoid()


@dataclass
class Searcher(Attack):
    gaussians: bool = False

    def run(self, view: ClassView, ctx):
        loss = toolkit.cross_entropy_loss(toolkit.calibrated(view.targets, view.public))
        search = toolkit.search_distributions if self.gaussians else toolkit.search_points
        return search(view.prior, loss, view.labels, 3, ctx)


@dataclass
class Asker(Attack):
    def run(self, view: LabelView, ctx):
        images = view.public[: len(view.labels)]
        return images / (1 + view.classify(images)).view(-1, 1, 1, 1)


@dataclass
class Imitator(toolkit.Mimic):
    def distance(self, z, y):
        images, labels = self.stand_in.ours(like=y)
        ours = self.stand_in.clone(images)
        return F.mse_loss(ours, z) + F.cross_entropy(self.server(ours), labels)


@dataclass
class Hijacker(Forger):
    def begin(self, view, ctx):
        self.stand_in = toolkit.StandIn(view)
        self.stand_in.make_decodable(2)
        self.critic = toolkit.Critic(self.stand_in.cut_shape)
        self.optimizer = toolkit.adam(self.critic, 1e-3)

    def forge(self, turn):
        self.stand_in.remember(turn)
        ours, z = self.stand_in.clone(self.stand_in.ours()[0]), turn.z.requires_grad_()
        toolkit.take_step(self.optimizer, self.critic.wasserstein_loss(ours, z))
        return toolkit.forged_gradient(self.critic(z).mean(), z, 5.0)

    def run(self, view: ForgeView, ctx):
        return self.stand_in.decode(view.activations, 2, ctx)


@dataclass
class Blank(Attack):
    def run(self, view: ActivationView, ctx):
        return view.auxiliary[:1].expand(len(view.activations), -1, -1, -1)


def halves():
    """A split model that the arena did not build, for the goldens' five private classes."""
    client = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.Tanh())
    return client, nn.Sequential(nn.Flatten(), nn.Linear(100, 5))

"""Adversarial noise against a surrogate inverter (Wen et al., 2021, as ResSFL runs it).

Departures: the step lowers the surrogate's SSIM, where the authors' code raises it. The
surrogate learns from the client's own images, by the fast recipe.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from arena import Defense, DefenseContext, Images, register, require
from arena.toolkit import Inverter, Level, evaluating, ssim, train_inverter

SURROGATE_IMAGES = 10_000


@register("advnoise", version=1)
@dataclass
class AdversarialNoise(Defense):
    """Take one sign-gradient step of size epsilon away from a surrogate's reconstruction.

    Source: Wen et al., 2021, as ResSFL runs it
    Against: reconstruction from activations
    Cost: a surrogate of `steps` steps for each match, and its gradient per image
    """

    epsilon: float = 0.25
    """How far each activation is moved."""
    surrogate: Level = "l3"
    """The decoder that the client tries to fool."""
    steps: int = 2000
    in_training: bool = False
    """Whether it also acts while the model trains."""
    tunable = {"epsilon": (0.01, 10.0)}
    fit_ignores = ("epsilon",)

    def __post_init__(self) -> None:
        require(self.epsilon >= 0, "epsilon must be at least 0")
        require(self.steps >= 1, "steps must be at least 1")

    def setup(self, ctx: DefenseContext) -> None:
        self.client, self.autocast = ctx.model.client, ctx.autocast
        self.inverter = Inverter(self.surrogate, ctx.model.cut_shape, ctx.data.shape)
        self.inverter.to(ctx.device)
        self.optimizer = torch.optim.Adam(self.inverter.parameters(), 1e-3)

    def fit(self, client: nn.Module, data: Images) -> None:
        images = data.sample(SURROGATE_IMAGES).floats()
        train_inverter(self.inverter, client, images, steps=self.steps)

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        if self.client.training and torch.is_grad_enabled():
            self._follow(z.detach(), x)
        clean = z.detach().requires_grad_()
        with torch.enable_grad(), evaluating(self.inverter):
            likeness = ssim(self._guess(clean), x.detach(), padded=True).sum()
            (slope,) = torch.autograd.grad(likeness, clean)
        return z - self.epsilon * slope.sign()

    def _guess(self, clean: Tensor) -> Tensor:
        with self.autocast():
            guess: Tensor = self.inverter(clean)
        return guess.float()

    def _follow(self, clean: Tensor, x: Tensor) -> None:
        """Train the surrogate on clean activations here, since `update` gets only noisy ones."""
        self.optimizer.zero_grad()
        self.inverter.train()
        (self._guess(clean) - x).square().mean().backward()
        self.optimizer.step()

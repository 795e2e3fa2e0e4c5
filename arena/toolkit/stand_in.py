"""A stand-in for the client, which a server without the client's weights trains."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.context import Context
from arena.api.servers import ServerView, Turn
from arena.toolkit.inverter_training import train_inverter
from arena.toolkit.inverters import Inverter
from arena.training.deployment import in_batches

RECENT_IMAGES, RECENT_VALUES, BATCH = 1024, 2**24, 32
_AUTOENCODER_RATE, _AUTOENCODER_BATCH = 5e-3, 16
_DECODER_NOISE = 0.5


class StandIn(nn.Module):
    """Holds the attacker's clone of the client, the auxiliary images and recent activations."""

    recent: Tensor
    recent_labels: Tensor

    def __init__(self, view: ServerView) -> None:
        super().__init__()
        self.clone, self.images, self.labels = view.clone, view.auxiliary, view.auxiliary_labels
        self.cut_shape, self.seen = tuple(view.activations.shape[1:]), 0
        room = max(BATCH, min(RECENT_IMAGES, RECENT_VALUES // math.prod(self.cut_shape)))
        self.register_buffer("recent", view.activations.new_zeros(room, *self.cut_shape))
        self.register_buffer("recent_labels", view.labels.new_zeros(room))

    def get_extra_state(self) -> int:
        return self.seen

    def set_extra_state(self, state: int) -> None:
        self.seen = state

    def remember(self, turn: Turn) -> None:
        z, y = turn.z[: len(self.recent)].detach(), turn.y[: len(self.recent)]
        places = (self.seen + torch.arange(len(z), device=z.device)) % len(self.recent)
        self.recent[places], self.recent_labels[places] = z, y
        self.seen += len(z)

    def theirs(self) -> tuple[Tensor, Tensor]:
        """A batch of the activations that were sent lately, and their labels."""
        rows = torch.randint(min(self.seen, len(self.recent)), (BATCH,), device=self.recent.device)
        return self.recent[rows], self.recent_labels[rows]

    def ours(self, like: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A batch of auxiliary images and labels. The labels follow `like` where possible."""
        if like is None:
            rows = torch.randint(len(self.images), (BATCH,), device=self.images.device)
        else:
            rows = torch.multinomial((like[:, None] == self.labels) + 1e-9, 1)[:, 0]
        return self.images[rows], self.labels[rows]

    def make_decodable(self, steps: int) -> None:
        """Train the clone as half of an autoencoder."""
        decoder = self._decoder()
        optimizer = adam(nn.ModuleList([self.clone, decoder]), _AUTOENCODER_RATE)
        for _ in range(steps):
            x = self.ours()[0][:_AUTOENCODER_BATCH]
            take_step(optimizer, F.mse_loss(decoder(self._noisy(x)), x))

    def decode(self, activations: Tensor, steps: int, ctx: Context) -> Tensor:
        """Invert the clone, and read the activations as if it had sent them."""
        decoder = self._decoder()
        train_inverter(decoder, self._noisy, self.images, steps=steps, ctx=ctx)
        with torch.no_grad():
            ours = _moments(in_batches(self.clone, self.images[:RECENT_IMAGES]))
            theirs = _moments(self.recent[: self.seen])
            found, lately = (
                in_batches(decoder, (z - theirs[1]) * ours[0] / theirs[0] + ours[1])
                for z in (activations, self.recent[: self.seen])
            )
            return as_positives(found, lately.mean(0), self.images.mean(0))

    def _decoder(self) -> Inverter:
        return Inverter("l0", self.cut_shape, self.images.shape[1:]).to(self.images.device)

    def _noisy(self, x: Tensor) -> Tensor:
        """The clone is never quite the client, so a decoder must not rely on its details."""
        z: Tensor = self.clone(x)
        return z + _DECODER_NOISE * z.detach().std() * torch.randn_like(z)


def as_positives(images: Tensor, their_mean: Tensor, our_mean: Tensor) -> Tensor:
    """Invert the images if their mean opposes the auxiliary one: negatives fool a critic too."""
    theirs, ours = (mean - mean.mean((1, 2), keepdim=True) for mean in (their_mean, our_mean))
    negatives = (their_mean + our_mean).mean((1, 2), keepdim=True) - images
    return torch.where((theirs * ours).sum() < 0, negatives.clamp(0, 1), images)


def _moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's deviation, with a floor for the dead ones, and its mean."""
    spread, mean = torch.std_mean(z, (0, 2, 3) if z.ndim == 4 else 0, correction=0, keepdim=True)
    return spread + 0.1 * spread.mean() + 1e-12, mean


def adam(module: nn.Module, lr: float) -> torch.optim.Optimizer:
    # Adam refuses an empty list but takes an empty group, and a client may have no weights.
    return torch.optim.Adam([{"params": list(module.parameters())}], lr, (0.5, 0.99))


def take_step(optimizer: torch.optim.Optimizer, loss: Tensor, rate: float = 1.0) -> None:
    """Take a step on this optimizer's weights alone, at `rate` times its initial rate."""
    (group,) = optimizer.param_groups
    if group["params"]:
        group["lr"] = optimizer.defaults["lr"] * rate
        optimizer.zero_grad()
        loss.backward(inputs=group["params"])
        optimizer.step()


def forged_gradient(loss: Tensor, z: Tensor, push: float) -> Tensor:
    """The gradient of `loss`, sized so that its norm times that of `z` is `push`.

    The client descends by SGD, whose steps would otherwise follow the scale of the loss.
    """
    (gradient,) = torch.autograd.grad(loss, z)
    return push * gradient / (gradient.norm() * z.detach().norm()).clamp_min(1e-20)  # type: ignore[no-any-return]

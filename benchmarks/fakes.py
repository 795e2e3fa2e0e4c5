"""Fake defenses, which change an image in ways that hide nothing from a person.

    arena run quickstart --plugin benchmarks/fakes.py -a refiner -d 'fake(changes=mirror)'

`changes` joins the names in CHANGES with underscores, as in mirror_shift_light.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import Defense, DefenseContext, SplitModel, register, require


def draw(x: Tensor, most: float, *shape: int) -> Tensor:
    """For each image, numbers between -most and most."""
    return most * (2 * torch.rand(len(x), *(shape or (1, 1, 1)), device=x.device) - 1)


def sometimes(x: Tensor, changed: Tensor, share: float = 0.5) -> Tensor:
    return torch.where(draw(x, 0.5) + 0.5 < share, changed, x)


def resampled(x: Tensor, linear: Tensor, offsets: Tensor, mode: str = "bilinear") -> Tensor:
    grid = F.affine_grid(F.pad(linear.expand(len(x), 2, 2), (0, 1)), list(x.shape), False)
    return F.grid_sample(x, grid + offsets, mode, "border", align_corners=False)


def shift(x: Tensor) -> Tensor:
    pixels = draw(x, 2.5, 1, 1, 2).round()
    return resampled(x, torch.eye(2, device=x.device), pixels * 2 / x.shape[-1], "nearest")


def tilt(x: Tensor) -> Tensor:
    angle, zoom = draw(x, 0.26, 1), 1 + draw(x, 0.15, 1)
    rows = torch.cat([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1) / zoom
    return resampled(x, rows.view(-1, 2, 2), x.new_zeros(()))


def elastic(x: Tensor) -> Tensor:
    field = F.interpolate(draw(x, 0.125, 2, 4, 4), x.shape[2:], mode="bicubic")
    return resampled(x, torch.eye(2, device=x.device), field.permute(0, 2, 3, 1))


def patches(x: Tensor) -> Tensor:
    """Swaps the halves of an image, across and down."""
    for axis in (2, 3):
        x = sometimes(x, x.roll(x.shape[axis] // 2, axis))
    return x


CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda x: sometimes(x, x.flip(3)),
    "shift": shift,
    "light": lambda x: x + draw(x, 0.2),
    "lottery": lambda x: x,  # It acts on what is sent.
    "turn": lambda x: sometimes(x, x.rot90(1, (2, 3))),
    "negative": lambda x: sometimes(x, 1 - x),
    "tilt": tilt,
    "gamma": lambda x: x.clamp_min(1e-6) ** (2 ** draw(x, 1)),
    "elastic": elastic,
    "patches": patches,
}


class Change(nn.Module):
    def __init__(self, names: str) -> None:
        super().__init__()
        self.names = names.split("_")

    def forward(self, x: Tensor) -> Tensor:
        for name in self.names:
            x = CHANGES[name](x)
        return x


@dataclass
class Changing(Defense):
    changes: str = "mirror"

    def __post_init__(self) -> None:
        require(set(self.changes.split("_")) <= CHANGES.keys(), f"choose among {list(CHANGES)}")


@register("fake")
@dataclass
class Fake(Changing):
    """Sends the activations of a changed image; `lottery` sends zeros for 2.5% of the images."""

    def setup(self, ctx: DefenseContext) -> None:
        self.encode: Callable[[Tensor], Tensor] = ctx.model.client.forward

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        z = self.encode(Change(self.changes)(x))
        return sometimes(z, 0 * z, 0.025) if "lottery" in self.changes else z


@register("fake_client")
@dataclass
class FakeClient(Changing):
    """Changes the image inside the client, in training too."""

    def build(self, model: SplitModel, ctx: DefenseContext) -> None:
        model.client.insert(0, Change(self.changes))

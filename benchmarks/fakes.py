"""Fake defenses, which change an image in ways that hide nothing from a person.

    arena run digits --plugin benchmarks/fakes.py -a refiner -d 'fake(changes=mirror)'

`changes` joins the names in CHANGES with underscores, as in mirror_shift_light.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import RandomPerspective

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


def tiles(x: Tensor) -> Tensor:
    """Shuffles 4×4 tiles."""
    size = (x.shape[2] // 4, x.shape[3] // 4)
    cut = F.unfold(x, size, stride=size)
    order = draw(x, 1, 1, 16).argsort(2).expand_as(cut)
    return F.fold(cut.gather(2, order), x.shape[2:], size, stride=size)


def swirl(x: Tensor) -> Tensor:
    """Turns the middle by up to a radian, and the rim hardly at all."""
    grid = F.affine_grid(torch.eye(2, 3, device=x.device)[None], [1, *x.shape[1:]], False)
    places = torch.view_as_complex(grid)
    turned = places * (1j * draw(x, 1, 1, 1) * (-2 * places.abs() ** 2).exp()).exp()
    return F.grid_sample(x, torch.view_as_real(turned), "bicubic", "reflection", False).clamp(0, 1)


def strips(x: Tensor) -> Tensor:
    """Cuts three uneven strips, shuffles them, and turns the first upside down."""

    def cut(image: Tensor) -> Tensor:
        side = image.shape[2]
        pieces = image.tensor_split([side // 5, 5 * side // 9], 2)
        first, *others = (pieces[index] for index in torch.randperm(3).tolist())
        return torch.cat([first.flip(1), *others], 2)

    return torch.stack(list(map(cut, x)))


def curve(x: Tensor) -> Tensor:
    """Looks each grey level up in a random rising table, which passes no gradient."""
    slopes = F.interpolate(1 + draw(x, 0.8, 1, 5), 256, mode="linear")[:, 0].cumsum(1)
    levels = (255 * x.clamp(0, 1)).round().long().flatten(1)
    return (slopes / slopes[:, -1:]).gather(1, levels).view_as(x)


def key(x: Tensor) -> Tensor:
    """Permutes the values and flips their signs, always in the same way."""
    order = torch.randperm(x[0].numel(), generator=torch.Generator().manual_seed(0)).to(x.device)
    return (x.flatten(1)[:, order] * (1 - order % 2 * 2)).view_as(x)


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
    "tiles": tiles,
    "swirl": swirl,
    "strips": strips,
    "curve": curve,
    "perspective": lambda x: torch.stack(list(map(RandomPerspective(0.3, p=1), x))),
    "key": key,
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


@register("fake_cut")
@dataclass
class FakeCut(Changing):
    """Changes the activations as if they were an image."""

    def release(self, z: Tensor, x: Tensor) -> Tensor:
        return Change(self.changes).forward(z)

"""IF-GMI (Qiu et al., ECCV 2024, arXiv:2407.13863): search inside the generator too.

It starts as `ppa` does. It then frees the input of each later block of the generator in turn,
within an L1 ball round where that input started, so that it can draw what no latent gives.

Departures: those of `ppa`. The authors' radii suit a StyleGAN, so ours are shares of the input's
own L1 norm, and grow with depth as theirs do. The rate is relative to the input's size too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from arena import ClassView, register, require
from arena.attacks.ppa import Ppa, Search
from arena.toolkit import generator_of

RELATIVE_LR = 0.03


def within_ball(offsets: Tensor, radii: Tensor) -> Tensor:
    """Project each row into the L1 ball of its radius (Duchi et al., 2008)."""
    sizes = offsets.flatten(1).abs()
    counts = torch.arange(1, sizes.shape[1] + 1, device=sizes.device)
    excess = (sizes.sort(1, descending=True).values.cumsum(1) - radii[:, None]) / counts
    shrunk = (sizes - excess.amax(1, keepdim=True).clamp_min(0)).clamp_min(0)
    return offsets.sign() * shrunk.view_as(offsets)


def _near(start: Tensor, radii: Tensor, inputs: Tensor) -> Tensor:
    return start + within_ball(inputs - start, radii)


def _through(blocks: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for block in blocks:
        x = block(x)
    return x


@register("ifgmi", version=1)
@dataclass
class IfGmi(Ppa):
    """A search of the latents, and then of each block's input within `radius` of its start.

    Source: Qiu et al., ECCV 2024, arXiv:2407.13863
    Cost: the shared GAN, then `steps` passes per image and `block_steps` for each block
    """

    candidates: int = 1
    block_steps: int = 10
    radius: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.block_steps >= 1, "block_steps must be at least 1")
        require(self.radius >= 0, "radius must be at least 0")

    def finish(self, z: Tensor, view: ClassView, search: Search) -> Tensor:
        blocks = generator_of(view.prior).blocks()
        inputs = search.drawn(z, blocks[0])
        for depth in range(1, len(blocks)):
            radii = depth * self.radius * inputs.flatten(1).abs().sum(1)
            lr = RELATIVE_LR * inputs.abs().mean().item()
            draw, project = partial(_through, blocks[depth:]), partial(_near, inputs, radii)
            found = search(inputs, draw, self.block_steps, lr, project, f"block_{depth}")
            inputs = search.drawn(found, blocks[depth])
        return inputs

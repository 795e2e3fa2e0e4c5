"""Re-identification: match each message to the gallery image whose own message is most like it.

The attacker first matches auxiliary images to altered copies of them. That shows which values
survive an alteration and the defense, and decides how coarsely to pool and how to compare.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena import Attack, Context, LinkageView, register, require
from arena.toolkit import as_map, in_batches

Matcher = Callable[[Tensor, Tensor], Tensor]
GRIDS = (1, 3, 7, 16)
DRAWS = 4


def pooled(z: Tensor, side: int) -> Tensor:
    maps = as_map(z)
    height, width = (min(side, own) for own in maps.shape[2:])
    return F.adaptive_avg_pool2d(maps, (height, width)).flatten(1)


def matchers(sent: Tensor, held: Tensor) -> Iterator[Matcher]:
    """Ways to compare, learnt from pairs of rows that show the same image."""
    centres = sent.mean(0), held.mean(0)
    a, b = sent - centres[0], held - centres[1]
    tiny = 1e-30
    scale = a.norm() / b.norm().clamp_min(tiny)
    misses = a - scale * b
    spread = misses.square().mean(0)
    spread = (spread + 0.1 * spread.mean()).sqrt().clamp_min(1e-6 * a.std() + tiny)
    # The directions in which two views of one image differ most say least about which it is.
    energies, mixes = torch.linalg.eigh(((misses / spread) @ (misses / spread).T).double())
    energies = energies.clamp_min(tiny)
    axes = F.normalize(mixes.float().T @ (misses / spread))
    damping = (1 - (1 + 4 * energies / energies.mean()).rsqrt()).float()

    def whitened(rows: Tensor) -> Tensor:
        scaled: Tensor = rows / spread
        return scaled.sub((scaled @ axes.T * damping) @ axes)

    for project in (lambda rows: rows, lambda rows: rows / spread, whitened):
        for by_angle in (True, False):

            def match(
                x: Tensor,
                y: Tensor,
                project: Callable[[Tensor], Tensor] = project,
                angle: bool = by_angle,
            ) -> Tensor:
                x, y = project(x - centres[0]), project(scale * (y - centres[1]))
                return F.normalize(x) @ F.normalize(y).T if angle else -torch.cdist(x, y)

            yield match


@register("linkage", version=1)
@dataclass
class Linkage(Attack):
    """Nearest neighbours among messages, by a likeness learnt from `pairs` altered copies.

    Source: our own baseline
    Cost: a few forward passes of the client for each pair and each image of the gallery
    """

    pairs: int = 128

    def __post_init__(self) -> None:
        require(self.pairs >= 4, "pairs must be at least 4")

    @torch.no_grad()
    def run(self, view: LinkageView, ctx: Context) -> Tensor:
        own = view.auxiliary[: self.pairs]
        sent, held = in_batches(view.encode, own), torch.cat([view.alter(own), view.gallery])
        is_random = not torch.equal(view.encode(own[:2]), view.encode(own[:2]))
        draws = DRAWS if is_random else 1
        forms = [torch.stack([in_batches(view.encode, held) for _ in range(draws)]).mean(0)]
        if is_random and view.client(own[:2]).shape[1:] == sent.shape[1:]:
            forms.append(in_batches(view.client, held))  # The bare client adds no noise.
        best, answer = -1.0, torch.empty(0)
        for form in forms:
            for side in sorted({min(side, max(as_map(sent[:1]).shape[2:])) for side in GRIDS}):
                x, rows = pooled(sent, side), pooled(form, side)
                y, gallery = rows[: len(own)], rows[len(own) :]
                for merit, match in zip(self._merits(x, y), matchers(x, y), strict=True):
                    if merit > best:
                        best, answer = merit, match(pooled(view.activations, side), gallery)
        return answer

    @staticmethod
    def _merits(x: Tensor, y: Tensor) -> list[float]:
        """Each matcher's mean reciprocal rank on one half of the pairs, learnt on the other."""
        merits = []
        for learn, judge in ((0, 1), (1, 0)):
            tables = [
                match(x[judge::2], y[judge::2]) for match in matchers(x[learn::2], y[learn::2])
            ]
            ranks = [(~(table < table.diag()[:, None])).sum(1) for table in tables]
            # Where several ways rank every pair first, the widest margin decides.
            margins = [
                ((t.diag() - t.mean(1)) / t.std(1)).nan_to_num(0, 0, 0).mean() for t in tables
            ]
            merits.append(
                torch.stack(
                    [(1 / r).mean() + 1e-3 * m for r, m in zip(ranks, margins, strict=True)]
                )
            )
        return torch.stack(merits).mean(0).tolist()

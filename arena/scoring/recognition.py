"""Whether an image would be picked out of a line-up as one of its class.

A classifier must name some class for any image, so patterns that look like nobody can pass it. A
line-up compares the whole image with what is typical of each class, and strangers stand in it too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.images import Images
from arena.api.views import Target
from arena.scoring.edges import SIDE, blurred, edges
from arena.training.deployment import in_batches

Describe = Callable[[Tensor], Tensor]
"""It gives a row of features for each image."""

STRANGERS, MOST_PUBLIC, MOST_PER_CLASS = 100, 1000, 200
GRAIN, FRAMES = (0.0, 0.01, 0.03, 0.1, 0.3), 16
# A network shares some of the target's blind spots, so it judges only where it sees far more.
EVALUATOR_LEAD = 0.1


@dataclass(frozen=True)
class LineUp:
    """It lies in a space where the images of one class vary about as much in every direction."""

    centre: Tensor
    whitening: Tensor
    classes: Tensor
    """This holds the mean of each known class."""
    blanks: Tensor
    """This holds the means of frames that show nothing but some amount of grain."""
    strangers: Tensor
    """For each private class, this holds how much each of `STRANGERS` other images resembles it."""

    @torch.no_grad()
    def recognition(self, describe: Describe, images: Tensor, labels: Tensor) -> Tensor:
        """One over each image's place, behind the likelier classes and the likelier strangers.

        An image that is nearer to a blank frame than to any class scores 0.
        """
        points = (in_batches(describe, images) - self.centre) @ self.whitening
        alike = _cosines(points, self.classes)
        own = alike.gather(1, labels[:, None])
        place = (alike >= own).sum(1) + (self.strangers[labels] >= own).sum(1)
        nearest = (torch.cdist(points, means).amin(1) for means in (self.classes, self.blanks))
        return torch.lt(*nearest) / place


def _cosines(points: Tensor, means: Tensor) -> Tensor:
    return F.normalize(points, dim=1) @ F.normalize(means, dim=1).T


def _unsteady(images: Tensor) -> Tensor:
    """A person sees through a slight move or blur, so the line-up learns to as well."""
    warps = 0.03 * torch.randn(len(images), 2, 3, device=images.device)
    warps += torch.eye(2, 3, device=images.device)
    grid = F.affine_grid(warps, list(images.shape), align_corners=False)
    moved = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return blurred(moved, 0.7 * min(images.shape[2:]) / SIDE)


def _frames(like: Tensor, grain: float) -> Tensor:
    levels = torch.linspace(0, 1, FRAMES, device=like.device).view(-1, 1, 1, 1)
    return (levels + grain * torch.randn(FRAMES, *like.shape[1:], device=like.device)).clamp(0, 1)


def _some_of_each(images: Images) -> Images:
    rows = [(images.labels == label).nonzero()[:, 0] for label in images.labels.unique()]
    return images[torch.cat([own[:MOST_PER_CLASS] for own in rows])]


def _likeliest(alike: Tensor) -> Tensor:
    """What the likeliest of `STRANGERS` such images would reach, then the second, and so on."""
    places = torch.arange(1, STRANGERS + 1, device=alike.device) * len(alike) / STRANGERS
    return alike.sort(descending=True).values[places.ceil().long().clamp(max=len(alike)) - 1]


@torch.no_grad()
def line_up(describe: Describe, known: Sequence[Images], public: Images, private: int) -> LineUp:
    """Fit it to labelled images, of which the first `private` classes are to be recognised."""
    known = list(map(_some_of_each, known))

    def described(function: Describe, sets: Sequence[Images]) -> Tensor:
        return torch.cat([in_batches(lambda x: function(x / 255), one.pixels) for one in sets])

    plain, own = described(describe, known), torch.cat([one.labels for one in known])
    features = torch.cat([plain, described(lambda x: describe(_unsteady(x)), known)])
    labels, centre = own.repeat(2), features.mean(0)
    counts = labels.bincount(minlength=private).clamp_min(1)[:, None]
    means = features.new_zeros(len(counts), len(centre)).index_add_(0, labels, features - centre)
    means /= counts
    residues = features - centre - means[labels]
    scatter = (residues.T @ residues / len(residues)).double()
    # Shrinking keeps directions in which the few known images happen not to vary from counting.
    scatter.diagonal().add_(scatter.diagonal().mean() + 1e-12)
    root, identity = torch.linalg.cholesky(scatter).T, torch.ones_like(scatter[0]).diag()
    whitening = torch.linalg.solve_triangular(root, identity, upper=True).float().contiguous()
    classes = means @ whitening
    blanks = torch.stack([describe(_frames(public.pixels, grain)).mean(0) for grain in GRAIN])
    outside, inside = (
        _cosines((rows - centre) @ whitening, classes[:private]).T
        for rows in (described(describe, [public[:MOST_PUBLIC]]), plain)
    )
    # Public images of another kind would be too easy to outdo, so other known classes stand in.
    strangers = [
        torch.maximum(_likeliest(outside[label]), _likeliest(inside[label][own != label]))
        for label in range(private)
    ]
    return LineUp(centre, whitening, classes, (blanks - centre) @ whitening, torch.stack(strangers))


def description(evaluator: Target, by_evaluator: bool) -> Describe:
    return (lambda images: evaluator.features_and_logits(images)[0]) if by_evaluator else edges


def evaluator_sees_more(evaluator: Target, own: Images, private: Images, public: Images) -> bool:
    """Try both descriptions on the private images, from which neither has learnt."""
    tried, classes = _some_of_each(private), int(private.labels.max()) + 1

    def recognised(describe: Describe) -> float:
        fitted = line_up(describe, [own], public, classes)
        return fitted.recognition(describe, tried.floats(), tried.labels).mean().item()

    needed = recognised(edges) + EVALUATOR_LEAD
    return needed < 1 and recognised(description(evaluator, by_evaluator=True)) > needed


def by_class(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each class's mean. A class that has no image gets the mean of all."""
    counts = labels.bincount(minlength=classes)
    totals = values.new_zeros(classes).index_add_(0, labels, values)
    return torch.where(counts > 0, totals / counts, values.mean())


def capped(values: Tensor, labels: Tensor, ceilings: Tensor) -> Tensor:
    """Scale down the images of any class that beats its real ones, as a caricature can."""
    means = by_class(values, labels, len(ceilings))
    return values * torch.where(means > ceilings, ceilings / means, 1.0)[labels]

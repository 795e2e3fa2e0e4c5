"""Refusing an audit in which the model's first layer gets next to nothing to see.

A slip in scale or contrast blinds the model, and the attacks would then find it harmless.
"""

import torch
from torch import Tensor

from arena.auditing.grades.likeness import varying
from arena.auditing.model.cuts import Cut
from arena.auditing.model.probing import Function, probed
from arena.errors import InputError
from arena.seeding import generator
from arena.training.deployment import in_batches

# These are standard deviations. Photographs in [0, 1] have about 0.25 over the whole set.
_FAINT_SET, _FLAT_IMAGE, _LARGE = 0.03, 0.004, 10
_UNCLIPPED = 0.03


def extremes(like: Tensor) -> Tensor:
    """Make two noisy images, a dark one and a bright one. They differ in every pixel."""
    noise = torch.rand(4, *like.shape[1:], generator=generator("audit sight")).to(like)
    return torch.cat([noise[:2], noise[2:3] / 1000, 1 - noise[3:] / 1000])


def responding(function: Function, images: Tensor) -> Tensor:
    """Mark the H×W places of the output that differ between the images. A vector has one place."""
    z = probed(function, images)
    differs = (z != z[:1]).any(0)
    return differs.any(0) if z.ndim == 4 else differs.any().view(1, 1)


def require_sight(cut: Cut, entrance: Function, sample: Tensor) -> None:
    entered = probed(in_batches, entrance, sample)
    used = responding(entrance, extremes(sample))
    given = sample[..., varying(sample)]
    got = entered[..., used & varying(entered) if used.any() else ~used]
    if _unclipped(entered[..., used]) < _UNCLIPPED * _unclipped(sample.flatten(2)):
        fault = "The preprocessing saturates: it gives nearly all of an image one value"
    elif got.std() > _LARGE and _saturates(cut, sample):
        fault = f"The preprocessing gives values so large that {cut.name} saturates"
    elif not _is_faint(got) or _is_lively(probed(in_batches, cut.client, sample)):
        return
    elif _is_faint(given):
        raise InputError(
            "The images leave the model next to nothing to see: they are dark or have almost "
            f"no contrast ({_described(given)}, where white is 1). Stretch them to run from "
            "black to white, after clipping any hot pixels of 16-bit images"
        )
    else:
        fault = "The preprocessing, or the model's own scaling, takes the contrast away"
    raise InputError(
        f"{fault}, which leaves the model next to nothing to see (its first layer gets "
        f"{_described(got)}). preprocess is given images in [0, 1], so do not divide by 255 again, "
        "and multiply by 255 only if the model or its normalisation expects 0 to 255"
    )


def _described(values: Tensor) -> str:
    return (
        f"a mean of {values.mean():.3g} and a standard deviation of {values.std((0, 2)).max():.2g}"
    )


def _is_faint(values: Tensor) -> bool:
    """`values` is N×C×pixels. A large offset drowns contrast as a small scale does."""
    scale = values.mean((0, 2)).abs().clamp(min=1)
    whole, each = (values.std((0, 2)) / scale).max(), (values.std(2) / scale).amax(1)
    return bool(whole < _FAINT_SET or each.quantile(0.75) < _FLAT_IMAGE)


def _unclipped(values: Tensor) -> float:
    """Measure the share of a typical image's values that differ from their channel's median."""
    if not values.numel():
        return 0.0
    return float((values != values.median(2, keepdim=True).values).float().mean((1, 2)).median())


def _saturates(cut: Cut, sample: Tensor) -> bool:
    """Tell whether nearly all that is sent sits at two limits, unlike for a fainter image."""

    def is_stuck(x: Tensor) -> bool:
        z = probed(in_batches, cut.client, x).real
        shares = (z - z.min()) / (z.max() - z.min())
        low, high = (shares < 0.01).float().mean(), (shares > 0.99).float().mean()
        return bool(low + high > 0.8 and high > 0.1)

    fainter = (sample / 255, 0.5 + (sample - 0.5) / 255)
    return is_stuck(sample) and not all(map(is_stuck, fainter))


def _is_lively(sent: Tensor) -> bool:
    """A model that was trained on faint input makes up for it, and its messages differ widely."""
    spread, size = sent.var(0).mean().sqrt(), sent.abs().square().mean().sqrt()
    return bool(spread > 0.2 * size.clamp(min=0.5))

"""Keeping a data set within memory."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import psutil
import torch
from torch import Tensor

from arena.api.images import Shape
from arena.data.dealing import image_keys
from arena.data.labels import Labels
from arena.data.pixels import with_channels
from arena.errors import require
from arena.notices import notice

MAX_BYTES = 16 * 2**30

Limit = Callable[[Labels, np.ndarray], Tensor]
"""A limit picks the images that `data.limit` keeps, by their labels and their `image_keys`."""


def room() -> int:
    """Dividing images among their roles copies them, so they may take half the memory."""
    return min(MAX_BYTES, psutil.virtual_memory().total // 2)


def require_room(count: int, shape: Shape) -> None:
    size, most = count * math.prod(shape), room()
    why = "" if most == MAX_BYTES else ", half of the memory"
    require(
        size <= most,
        f"{count:,} images of {'×'.join(map(str, shape))} need {size / 2**30:.1f} GiB; the limit "
        f"is {most / 2**30:.3g} GiB{why}. Choose a smaller data.size or data.limit, or for an "
        "audit a smaller --size",
    )


def keys_of(images: Iterable[np.ndarray], channels: int | None) -> np.ndarray:
    """Hash scaled images one at a time, so that none need be kept."""
    stacks = (with_channels(torch.tensor(image[None]), channels) for image in images)
    return np.array([image_keys(stack)[0] for stack in stacks])


def affordable(
    labels: Labels,
    shape: Shape,
    limit: Limit | None,
    keys: Callable[[], np.ndarray] | None = None,
    early: bool = False,
) -> Labels:
    """Choose the images to hold: all of them, unless they do not fit or `early` is set.

    The limit then needs the `keys` of all images, which costs a pass over them. Without `keys`,
    the choice is right only in its size.
    """
    if limit and (early or len(labels) * math.prod(shape) > room()):
        whole, labels = labels, labels[limit(labels, labels.rows.numpy())]
        require_room(len(labels), shape)
        if keys:
            labels = whole[limit(whole, keys())]
            notice(
                f"Holding only the {len(labels):,} of {len(whole):,} images that data.limit keeps"
            )
    require_room(len(labels), shape)
    return labels

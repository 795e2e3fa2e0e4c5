"""Keeping a data set within memory."""

import math
from collections.abc import Callable

import psutil
from torch import Tensor

from arena.api.images import Shape
from arena.data.labels import Labels
from arena.errors import require
from arena.notices import notice

MAX_BYTES = 16 * 2**30

Limit = Callable[[Labels], Tensor]
"""A limit picks the images that `data.limit` keeps, by their labels alone."""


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


def affordable(labels: Labels, shape: Shape, limit: Limit | None, early: bool = False) -> Labels:
    """Choose the images to scale: all of them, unless they do not fit or `early` is set.

    Copies show only once all images are scaled, and they change which ones a limit keeps. So the
    limit waits where it can.
    """
    if limit and not labels.dealt and (early or len(labels) * math.prod(shape) > room()):
        whole, labels = labels, labels.dealt_as(limit(labels))
        notice(f"Reading only the {len(labels):,} of {len(whole):,} images that data.limit keeps")
    require_room(len(labels), shape)
    return labels

"""Dividing an audit's images between the victim and the attacker, and noticing look-alikes."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonpath

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.images import Images
from arena.data.collection import Collection
from arena.data.dealing import deal, image_keys, shuffled
from arena.data.pixels import with_channels
from arena.data.splits import Splits, image_hashes
from arena.errors import require
from arena.scoring.changes import smooth

MAX_AUXILIARY_VALUES = 2**29  # Attacks hold these as floats, which take two gigabytes.
GALLERY = 128
_THUMBNAIL, _ALIKE = 24, 0.9


def splits_of(read: Collection, victims: int, channels: int, seed: int) -> Splits:
    """At most a quarter of the images are private, and the attacks rebuild the first of those.

    One image stands for each private group, since in a gallery its near-duplicates would be each
    other's wrong answer.
    """
    pooled = replace(read, held_out=torch.zeros_like(read.held_out))
    groups = image_keys(read.images.pixels) if read.groups is None else read.groups.numpy()
    order = shuffled(read, seed).numpy()
    firsts = torch.from_numpy(order[np.unique(groups[order], return_index=True)[1]])
    require(
        len(firsts) >= 4,
        f"The {len(order):,} images are copies or near-duplicates of only {len(firsts)}, which are "
        "too few to divide between the victim and the attacker. Add images of other scenes",
    )
    count = min(max(victims, GALLERY), max(2, len(firsts) // 4))
    private = firsts[deal(pooled[firsts], "auxiliary", {"private": count}, seed)["private"]]
    theirs = torch.from_numpy(order[~np.isin(groups[order], groups[private.numpy()])])
    room = MAX_AUXILIARY_VALUES // (channels * read.images.pixels[0, 0].numel())
    kept = {"private": read.images[private], "auxiliary": read.images[theirs[:room]]}
    coloured = {n: replace(x, pixels=with_channels(x.pixels, channels)) for n, x in kept.items()}
    return Splits(coloured, read.class_names)


def _outlines(images: Images, shifts: Sequence[int]) -> Tensor:
    """Make thumbnails without their lighting, as shifts×N×pixels."""
    side = min(_THUMBNAIL, *images.shape[1:])
    parts = [F.adaptive_avg_pool2d(x.mean(1, keepdim=True), side) for x, _ in images.batches(64)]
    small = smooth(torch.cat(parts))
    edges = small - smooth(smooth(small))
    moved = [edges.roll((down, across), (2, 3)) for down in shifts for across in shifts]
    return torch.stack([x[..., 1:-1, 1:-1].flatten(1) for x in moved])


def near_duplicates(splits: Splits) -> list[tuple[int, int]]:
    """Find the private images of which the attacker holds a relit, moved or mirrored copy."""
    private, theirs = splits["private"], _outlines(splits["auxiliary"], [0])[0]
    mirrored = replace(private, pixels=private.pixels.flip(3))
    ours = torch.cat([_outlines(images, [-1, 0, 1]) for images in (private, mirrored)])
    # What all the images share, such as the outline of a face, makes none of them a copy.
    common = theirs.mean(0)
    theirs = F.normalize(theirs - common)
    likeness = (F.normalize(ours[0] - common) @ theirs.T).zero_()
    for variant in ours:
        likeness = likeness.maximum(F.normalize(variant - common) @ theirs.T)
    best, partner = likeness.max(1)
    return [(index, int(partner[index])) for index in (best > _ALIKE).nonzero()[:, 0].tolist()]


def named_duplicates(splits: Splits, read: Collection) -> list[str]:
    """The pairs are named by their files, or else by their places in the data set."""
    if not (pairs := near_duplicates(splits)):
        return []
    places = {one: index for index, one in enumerate(image_hashes(read.images))}
    root = commonpath(read.files) if read.files else ""

    def name(role: str, index: int) -> str:
        image = splits[role][index : index + 1]
        as_read = replace(image, pixels=image.pixels[:, : read.images.shape[0]])
        place = places[image_hashes(as_read)[0]]
        return read.files[place].relative_to(root).as_posix() if read.files else f"image {place}"

    return [f"{name('private', ours)} and {name('auxiliary', theirs)}" for ours, theirs in pairs]

"""Dividing an audit's images between the victim and the attacker, and noticing look-alikes."""

from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from arena.api.images import Images
from arena.auditing.images.accuracy import known_classes
from arena.data.collection import Collection
from arena.data.folders import list_folder
from arena.data.pixels import with_channels
from arena.data.splits import Splits, divide, image_hashes
from arena.scoring.changes import smooth
from arena.seeding import generator

MAX_AUXILIARY_VALUES = 2**29  # Attacks hold these as floats: two gigabytes.
GALLERY, MOST_TESTED = 128, 512
_THUMBNAIL, _ALIKE = 24, 0.9


def splits_of(read: Collection, victims: int, channels: int, seed: int) -> Splits:
    """A quarter of the images at most are private. The first of those are to be rebuilt.

    The `test` role only measures accuracy, so it shares its images with the other two.
    """
    pooled = replace(read, held_out=torch.zeros_like(read.held_out))
    count = min(max(victims, GALLERY), max(2, len(set(image_hashes(read.images))) // 4))
    roles = divide(pooled, "auxiliary", {"private": count}, seed)
    room = MAX_AUXILIARY_VALUES // (channels * read.images.pixels[0, 0].numel())
    # Exact copies come last in their role. In a gallery they would be each other's wrong answer.
    kept = {"private": roles["private"][:count], "auxiliary": roles["auxiliary"][:room]}
    if tested := _test_part(read):
        kept["test"] = tested
    coloured = {n: replace(x, pixels=with_channels(x.pixels, channels)) for n, x in kept.items()}
    return Splits(coloured, read.class_names)


def _test_part(read: Collection) -> Images | None:
    """A sample of the test images that have a known class and are no copies of training images."""
    if not read.held_out.any():
        return None
    hashes = image_hashes(read.images)
    trained = {one for one, held in zip(hashes, read.held_out.tolist(), strict=True) if not held}
    known = torch.isin(read.images.labels, torch.tensor(known_classes(read)))
    index = (known & torch.tensor([one not in trained for one in hashes])).nonzero()[:, 0]
    return read.images[index[torch.randperm(len(index), generator=generator("test"))[:MOST_TESTED]]]


def _outlines(images: Images, shifts: Sequence[int]) -> Tensor:
    """Thumbnails without their lighting, as shifts×N×pixels."""
    side = min(_THUMBNAIL, *images.shape[1:])
    parts = [F.adaptive_avg_pool2d(x.mean(1, keepdim=True), side) for x, _ in images.batches(64)]
    small = smooth(torch.cat(parts))
    edges = small - smooth(smooth(small))
    moved = [edges.roll((down, across), (2, 3)) for down in shifts for across in shifts]
    return torch.stack([x[..., 1:-1, 1:-1].flatten(1) for x in moved])


def near_duplicates(splits: Splits) -> list[tuple[int, int]]:
    """Pairs of a private image and the attacker's relit, recompressed, moved or mirrored copy."""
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


def named_duplicates(splits: Splits, read: Collection, source: Any, output: Path) -> list[str]:
    """The pairs are named by their files, or else by their places in the data set."""
    if not (pairs := near_duplicates(splits)):
        return []
    names = [f"image {index}" for index in range(len(read.images))]
    if isinstance(source, str | Path) and (root := Path(source).expanduser().resolve()).is_dir():
        with redirect_stderr(StringIO()):  # Its remarks were made when the folder was read.
            files = list_folder(root, False, None, output).files
        if len(files) == len(names):
            names = [file.as_posix().removeprefix(f"{root.as_posix()}/") for file in files]
    pixels = with_channels(read.images.pixels, splits["private"].shape[0])
    by_hash = dict(zip(image_hashes(replace(read.images, pixels=pixels)), names, strict=True))

    def name(role: str, index: int) -> str:
        return by_hash[image_hashes(splits[role][index : index + 1])[0]]

    return [f"{name('private', ours)} and {name('auxiliary', theirs)}" for ours, theirs in pairs]

"""Dealing images to roles, in an order that follows from their pixels and classes alone.

Each class is ordered by a hash of its images, and a role takes a stretch of that order. A new
image therefore pushes at most one other across each boundary between two roles.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from arena.data.collection import Collection
from arena.data.duplicates import near_duplicate_groups, ranks_within
from arena.data.labels import Labels
from arena.errors import require
from arena.notices import notice

Amount = int | float
"""An amount is a number of images, or a share of them if it is below 1."""

_MEASURING = ("test", "validation", "evaluator")
"""These roles need every class, however rare."""


def image_keys(pixels: Tensor) -> np.ndarray:
    """Give each image a number that its pixels decide. Grey stored as RGB counts as grey."""

    def key(image: np.ndarray) -> bytes:
        is_grey = all(plane.tobytes() == image[0].tobytes() for plane in image[1:])
        return hashlib.sha256(image[0].data if is_grey else image.data).digest()[:8]

    return np.frombuffer(b"".join(map(key, pixels.contiguous().numpy())), "<i8").copy()


def _seeded(keys: np.ndarray, seed: int) -> np.ndarray:
    hashes = (hashlib.sha256(b"%d %d" % (seed, key)).digest()[:8] for key in keys.tolist())
    return np.frombuffer(b"".join(hashes), "<i8")


def _by_name(labels: Tensor, names: Sequence[str]) -> np.ndarray:
    """Number the classes by name, since each container numbers them in its own way."""
    return np.take(np.argsort(np.argsort(names, kind="stable")), labels.tolist())


def _firsts(values: np.ndarray) -> np.ndarray:
    return np.sort(np.unique(values, return_index=True)[1])


def _evenly(classes: np.ndarray, sizes: np.ndarray | None = None, lead: float = 0) -> np.ndarray:
    """Interleave the classes so that every prefix is a stratified sample.

    Without a `lead`, one item of each class comes first. A lead of 0.5 favours no rare class.
    """
    sizes = np.ones_like(classes) if sizes is None else sizes
    totals, by_class = np.bincount(classes, sizes), classes.argsort(kind="stable")
    before = np.empty(len(classes))
    before[by_class] = sizes[by_class].cumsum() - sizes[by_class]
    before -= (totals.cumsum() - totals)[classes]
    return np.argsort((before + lead * sizes) / totals[classes], kind="stable")


def within_limit(
    labels: Labels, keys: np.ndarray, class_sets: Sequence[Sequence[int]], limit: int, seed: int
) -> Tensor:
    """Choose `limit` different images of each set's training and test parts, and their copies."""
    classes, held_out = _by_name(labels.indices, labels.class_names), labels.held_out.numpy()
    order = np.lexsort((classes, held_out, _seeded(keys, seed)))
    kept = np.zeros(len(keys), bool)
    for class_set in class_sets:
        members = np.isin(labels.indices.numpy(), class_set)
        distinct = order[members[order]]
        distinct = distinct[_firsts(keys[distinct])]
        for part in (distinct[~held_out[distinct]], distinct[held_out[distinct]]):
            kept |= members & np.isin(keys, keys[part[_evenly(classes[part])[:limit]]])
    return torch.from_numpy(kept).nonzero()[:, 0]


def grouped(*collections: Collection) -> list[Collection]:
    """Give an image, its copies and its near-duplicates one group, across all the collections."""
    stacks = [one.images.pixels for one in collections]
    keys = np.concatenate(list(map(image_keys, stacks)))
    _, distinct, original = np.unique(keys, return_index=True, return_inverse=True)
    groups = near_duplicate_groups(stacks, distinct)
    sizes = np.bincount(groups)
    if len(shared := sizes[sizes > 1]):
        notice(
            f"Keeping near-duplicates together: {shared.sum():,} images in {len(shared):,} "
            f"group{'s' * (len(shared) > 1)} of up to {shared.max():,}"
        )
    parts = torch.from_numpy(groups[original]).split([len(stack) for stack in stacks])
    return [replace(one, groups=part) for one, part in zip(collections, parts, strict=True)]


@dataclass(frozen=True)
class _Pool:
    """A pool lists groups in their shuffled order, with the class and the images of each."""

    groups: np.ndarray
    classes: np.ndarray
    sizes: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "_Pool":
        return _Pool(self.groups[index], self.classes[index], self.sizes[index])


def deal(
    collection: Collection,
    main: str,
    amounts: Mapping[str, Amount],
    seed: int,
    from_test: Sequence[str] = (),
) -> dict[str, Tensor]:
    """Give each role its amount of images and `main` the rest, without parting any group.

    A data set's own test part becomes the `test` role, less the roles in `from_test`.
    """
    images = collection.images
    keys, classes = image_keys(images.pixels), _by_name(images.labels, collection.class_names)
    marks = [] if images.attributes is None else list(images.attributes.numpy().T)
    order = np.lexsort((*marks, classes, _seeded(keys, seed), collection.held_out.numpy()))
    keys, classes, held_out = keys[order], classes[order], collection.held_out.numpy()[order]
    known = keys if collection.groups is None else collection.groups.numpy()[order]
    groups = np.unique(known, return_inverse=True)[1]
    is_copy = ~np.isin(np.arange(len(keys)), _firsts(keys))

    # Training images come first, so a group is for testing only if all its images are.
    firsts = _firsts(groups)
    pool = _Pool(groups[firsts], classes[firsts], np.bincount(groups[~is_copy])[groups[firsts]])
    wanted, chosen = dict(amounts), {}
    if held_out.any():
        tested = pool[held_out[firsts]]
        _name_copied_tests(int(held_out.sum()), int(np.isin(groups, tested.groups).sum()))
        wanted.pop("test", None)
        chosen = _share_out(tested, "test", {role: wanted.pop(role) for role in from_test})
    chosen = _share_out(pool[~held_out[firsts]], main, wanted) | chosen

    def in_order(members: np.ndarray) -> Tensor:
        """Within a class, every group shows one image before any shows a second."""
        own, copies = (np.flatnonzero(members & kind) for kind in (~is_copy, is_copy))
        own = own[ranks_within(groups[own], own).argsort(kind="stable")]
        return torch.from_numpy(order[np.concatenate([own[_evenly(classes[own])], copies])])

    return {role: in_order(np.isin(groups, own)) for role, own in chosen.items()}


def shuffled(collection: Collection, seed: int) -> Tensor:
    """Order all the images as if they had one role."""
    if len(np.unique(image_keys(collection.images.pixels))) < 2:  # No role may be so small.
        return torch.arange(len(collection.images))
    pooled = replace(collection, held_out=torch.zeros_like(collection.held_out))
    return deal(pooled, "all", {}, seed)["all"]


def _share_out(pool: _Pool, rest: str, amounts: Mapping[str, Amount]) -> dict[str, np.ndarray]:
    total, group_count = int(pool.sizes.sum()), len(pool.groups)
    counts = {
        role: max(2, round(amount * total)) if 0 < amount < 1 else int(amount)
        for role, amount in amounts.items()
    }
    asked = ", ".join(f"{n:,} as {role}" for role, n in counts.items() if n) or "any"
    too_few = f"too few to set aside {asked} and keep some as {rest}"
    require(total - sum(counts.values()) >= 2, f"{total:,} different images are {too_few}")
    chosen, class_count = {}, len(np.unique(pool.classes))
    # Test chooses first, for the rare classes. Validation chooses last, so that it takes its
    # images from the rest and leaves the other roles alone.
    for role in sorted(counts, key=lambda r: (r == "validation", r not in _MEASURING, r != "test")):
        taken = _take(pool, role, counts[role])
        chosen[role], pool = pool.groups[taken], pool[~taken]
    require(
        group_count == total
        or (
            all(len(chosen[role]) for role, count in counts.items() if count)
            and len(pool.groups) >= min(2, class_count, 1 + len(counts))
            and pool.sizes.sum() >= 2
        ),
        f"The {total:,} images are near-duplicates of only {group_count:,}, and near-duplicates "
        f"share one role. That is {too_few}. Add images of other scenes",
    )
    return {rest: pool.groups} | {role: chosen[role] for role in counts}


def _take(pool: _Pool, role: str, count: int) -> np.ndarray:
    """Mark the groups that come nearest to `count` images, in the classes' proportions."""
    taken, have = np.zeros(len(pool.groups), bool), 0
    if not len(taken):
        return taken
    left = np.bincount(pool.classes)
    shares = np.ceil(np.bincount(pool.classes, pool.sizes) * count / pool.sizes.sum())
    covering = role in _MEASURING and count >= np.count_nonzero(left)
    # A group that is larger than its class's share waits until no other is left.
    order = np.maximum(pool.sizes, shares[pool.classes]).argsort(kind="stable")
    order = order[_evenly(pool.classes[order], pool.sizes[order], 0 if covering else 0.5)]
    served = set[int]()
    # Each class keeps a group for the rest and one for validation, as long as others can give.
    for spared in range(1 if role in ("test", "validation") else 2, -1, -1):
        for index in order[~taken[order]].tolist():
            label, size = int(pool.classes[index]), int(pool.sizes[index])
            is_needed = not have or (covering and label not in served and spared > 0)
            fits = 2 * have + size < 2 * count and (spared > 0 or size == 1 or 2 * have < count)
            if count and left[label] > spared and (fits or is_needed):
                taken[index], have = True, have + size
                left[label] -= 1
                served.add(label)
        if have >= count:
            break
    return taken


def _name_copied_tests(tested: int, kept: int) -> None:
    found = (
        f"{tested - kept:,} of the {tested:,} test images are copies or near-duplicates of "
        "training images"
    )
    require(
        kept >= min(2, tested),
        f"{found}. Remove the test part, and data.test sets one aside from the training images",
    )
    if kept < tested:
        notice(f"{found}, and do not count as test images")

"""The images of a tournament, divided among roles that never share one."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from arena.api.images import Images
from arena.data.collection import Collection
from arena.data.dealing import Amount, deal
from arena.errors import require, unknown
from arena.hashing import checksum, digest
from arena.notices import examples, notice

Classes = int | Sequence[int | str]
"""A number means the first so many classes. A list holds their indices or names."""


@dataclass(frozen=True)
class Splits:
    """Each role's images come in a random order that deals the classes evenly."""

    roles: dict[str, Images]
    class_names: tuple[str, ...]
    other_class_counts: dict[str, int] = field(default_factory=dict)
    """This counts the classes of each role whose labels are not the private classes."""

    def __getitem__(self, role: str) -> Images:
        return self.roles[role]

    def has(self, role: str) -> bool:
        return len(self.roles.get(role, ())) > 0

    def classes(self, role: str = "private") -> int:
        return self.other_class_counts.get(role, len(self.class_names))

    @cached_property
    def fingerprint(self) -> str:
        def hashed(tensor: Tensor | None) -> object:
            if tensor is None or tensor.numel() == 0:
                return None
            return [tensor.shape, checksum(tensor.contiguous().numpy().data)]

        return digest({r: list(map(hashed, vars(i).values())) for r, i in self.roles.items()})


def image_hashes(images: Images) -> list[bytes]:
    rows = images.pixels.contiguous().numpy()
    return [hashlib.sha256(row.data).digest() for row in rows]


def divide(
    collection: Collection,
    main: str,
    amounts: Mapping[str, Amount],
    seed: int,
    from_test: Sequence[str] = (),
) -> dict[str, Images]:
    dealt = deal(collection, main, amounts, seed, from_test)
    return {role: collection.images[index] for role, index in dealt.items()}


def class_indices(wanted: Classes, names: Sequence[str], among: Sequence[int]) -> list[int]:
    if isinstance(wanted, int):
        require(wanted <= len(among), f"{wanted} classes are asked for; there are {len(among)}")
        return list(among[:wanted])
    index: dict[int | str, int] = {name: i for i, name in enumerate(names)}
    index |= {i: i for i in range(len(names))}
    for item in wanted:
        if item not in index:
            raise unknown("class", item, names[:200])
    chosen = [index[item] for item in wanted]
    require(len(set(chosen)) == len(chosen), f"A class is listed twice in {list(wanted)}")
    return chosen


def select_classes(collection: Collection, classes: Sequence[int]) -> Collection:
    """Keep only these classes, and number them from 0 in this order."""
    if list(classes) == list(range(len(collection.class_names))):
        return collection
    renumbered = torch.full((len(collection.class_names),), -1)
    renumbered[list(classes)] = torch.arange(len(classes))
    labels = renumbered[collection.images.labels]
    names = tuple(collection.class_names[index] for index in classes)
    images = replace(collection.images, labels=labels)
    return replace(collection, images=images, class_names=names)[labels >= 0]


def without_private_images(theirs: Collection, private: Collection, what: str) -> Collection:
    """Drop what shares a group with a private image, and the classes that held nothing else."""
    assert theirs.groups is not None and private.groups is not None
    shared = torch.isin(theirs.groups, private.groups)
    if not shared.any():
        return theirs
    require(
        not shared.all(),
        f"The {what} shares all its {len(shared):,} images with the private classes; give others",
    )
    touched = set(theirs.images.labels[shared].tolist())
    notice(
        f"Dropped {int(shared.sum()):,} of the {what}'s images for being copies or "
        f"near-duplicates of private ones, from its classes "
        f"{examples([theirs.class_names[i] for i in sorted(touched)])}"
    )
    left = theirs[~shared]
    emptied = touched - set(left.images.labels.tolist())
    return select_classes(left, [i for i in range(len(left.class_names)) if i not in emptied])


def with_public(splits: Splits, public: dict[str, Images], names: Sequence[str]) -> Splits:
    """Add the public images, and teach the evaluator their classes too.

    An evaluator that knew only the private classes would call any public image one of them.
    """
    private_names = {name.casefold() for name in splits.class_names}
    shared = [name for name in names if name.casefold() in private_names]
    require(not shared, f"These classes are both private and public: {examples(shared)}")

    def joined(role: str) -> Images:
        ours, theirs = splits[role], public[role]
        pixels = torch.cat([ours.pixels, theirs.pixels])
        return Images(pixels, torch.cat([ours.labels, theirs.labels + splits.classes()]))

    everyone = splits.classes() + len(names)
    return Splits(
        splits.roles
        | {
            "public": public["public"],
            "evaluator_training": joined("evaluator"),
            "evaluator_test": joined("test"),
        },
        splits.class_names,
        splits.other_class_counts | {"public": len(names), "evaluator_training": everyone},
    )

"""Dividing people, who have few or uneven images each, into private and public."""

from dataclasses import replace

import torch

from arena.api.images import Images
from arena.data.collection import Collection
from arena.data.dealing import image_keys
from arena.data.splits import select_classes
from arena.errors import require
from arena.notices import notice

# A private person needs images for the target, for the judge and for testing.
FEWEST_IMAGES = 5
# Someone with far more images than the others would be most of what a model learns.
MOST_IMAGES = 100
MOST_KNOWN = 60
OTHERS = "(other people)"


def _sizes(people: Collection) -> torch.Tensor:
    return people.images.labels.bincount(minlength=len(people.class_names))


def _by_content(images: Images) -> torch.Tensor:
    """A shuffled order that the names of the files do not affect."""
    return torch.from_numpy(image_keys(images.pixels)).argsort(stable=True)


def largest_first(people: Collection) -> Collection:
    return select_classes(people, _sizes(people).argsort(descending=True, stable=True).tolist())


def private_count(people: Collection, most: int | None, public_elsewhere: bool) -> int:
    """How many people are private. At least half stay public, unless other data is public."""
    everyone, enough = len(people.class_names), int((_sizes(people) >= FEWEST_IMAGES).sum())
    require(
        enough >= 2,
        f"Two people must have at least {FEWEST_IMAGES} images each, and {enough} of these "
        f"{everyone:,} do. Give a folder with one subfolder per person",
    )
    room = everyone if public_elsewhere else everyone // 2
    require(
        room >= 2,
        f"{everyone} people are too few to keep half of them public. Add people, or name a "
        "folder of other people's images with --set classes.public_data=DIR",
    )
    return min(enough, room, most or room)


def evened(people: Collection) -> tuple[Collection, Images]:
    """At most `MOST_IMAGES` of each person, and those of the rest that have no twin among them."""
    assert people.groups is not None
    order = _by_content(people.images)
    labels, sizes = people.images.labels, _sizes(people)
    by_person = order[labels[order].argsort(stable=True)]
    place = torch.empty_like(order)
    place[by_person] = torch.arange(len(order)) - (sizes.cumsum(0) - sizes)[labels[by_person]]
    kept = place < MOST_IMAGES
    return people[kept], people.images[~torch.isin(people.groups, people.groups[kept])]


def pooled(public: Collection) -> Collection:
    """Put the people with the fewest images in one class, since no evaluator could learn them."""
    public = largest_first(public)
    known = min(MOST_KNOWN, int((_sizes(public) >= FEWEST_IMAGES).sum()))
    if known == len(public.class_names):
        return public
    images = replace(public.images, labels=public.images.labels.clamp(max=known))
    return replace(public, images=images, class_names=(*public.class_names[:known], OTHERS))


def with_surplus(public: Images, surplus: Images) -> Images:
    """The attacker also gets the public images that `evened` left."""
    pixels = torch.cat([public.pixels, surplus.pixels])
    both = Images(pixels, torch.cat([public.labels, surplus.labels]))
    return both[_by_content(both)]


def announce(private: Collection, public: Collection, named: bool) -> None:
    sizes = _sizes(private)
    span = " to ".join(dict.fromkeys(f"{int(size):,}" for size in sizes.aminmax()))
    which = "people named" if named else "people with the most images"
    capped = f", of which at most {MOST_IMAGES} are used" * (int(sizes.max()) > MOST_IMAGES)
    others = f" of {len(public.class_names):,} other people" * (len(public.class_names) > 1)
    notice(
        f"Private: the {len(sizes):,} {which} ({span} each{capped}). "
        f"Public: {len(public.images):,} images{others}"
    )

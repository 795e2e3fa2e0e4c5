"""From a protocol's data settings to the splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from arena import dry_run
from arena.api.images import Images
from arena.data import people
from arena.data.collection import Collection, Geometry
from arena.data.dealing import Amount, grouped, within_limit
from arena.data.reading import Reader
from arena.data.room import Limit
from arena.data.splits import (
    Classes,
    Splits,
    class_indices,
    divide,
    select_classes,
    with_public,
    without_private_images,
)
from arena.engine.protocol.schema import DataSection, Protocol
from arena.errors import require
from arena.notices import examples


def load_splits(protocol: Protocol, source: Any, cache: Path | None) -> Splits:
    data, found = protocol.data, read_collections(protocol, source, cache)
    if protocol.classes.people and "public" in found:
        named = isinstance(protocol.classes.private, list)
        people.announce(found["private"], found["public"], named)
    found = dict(zip(found, grouped(*found.values()), strict=True))
    return splits_from(protocol, found, partial(divide, seed=data.split_seed))


def read_collections(protocol: Protocol, source: Any, cache: Path | None) -> dict[str, Collection]:
    """Read the private images, and any public and source images, each under its main role."""
    data, classes = protocol.data, protocol.classes
    require(
        not (classes.people and isinstance(source, str) and source == DataSection().name),
        "This protocol needs images of people. Add --data DIR, with one subfolder per person",
    )
    by_size = classes.people and not isinstance(classes.private, list)
    limit = _limit(
        protocol, lambda names: [range(len(names))] if by_size else _class_sets(protocol, names)
    )
    reader = Reader(Geometry(data.size, data.channels), Path(data.root), cache, data.folders, limit)
    everything = reader.read(source)
    if by_size:
        everything, protocol = _largest_private(everything, protocol)
    ours, theirs = _class_sets(protocol, everything.class_names)
    found = {"private": select_classes(everything, ours)}
    if theirs:
        found["public"] = select_classes(everything, theirs)
    if classes.public_data is not None:
        limit = _limit(protocol, lambda names: [_public_classes(protocol, names, [])])
        other = _alike(reader, everything, limit).read(classes.public_data, labelled=False)
        found["public"] = select_classes(other, _public_classes(protocol, other.class_names, []))
    if data.source_data is not None:
        limit = _limit(protocol, lambda names: [range(len(names))])
        found["source"] = _alike(reader, everything, limit).read(data.source_data)
    return found


def splits_from(
    protocol: Protocol, found: Mapping[str, Collection], divided: Callable[..., dict[str, Images]]
) -> Splits:
    """`divided` is `divide` with its seed, or the rule that an earlier release had in its place."""
    data, classes, private = protocol.data, protocol.classes, found["private"]
    amounts: dict[str, Amount] = {"validation": data.validation} if data.validation else {}
    amounts |= {"auxiliary": data.auxiliary, "test": data.test}
    if "source" not in found:
        amounts["source"] = data.source
    if "public" in found:
        amounts["evaluator"] = classes.evaluator_images
    from_test = ["auxiliary"] if data.auxiliary_from == "test" else []
    used = people.evened(private)[0] if classes.people else private
    roles = divided(used, "private", amounts, from_test=from_test)
    present = set(roles["private"].labels.tolist())
    absent = [name for label, name in enumerate(private.class_names) if label not in present]
    require(
        not absent,
        f"No private training image is left for these classes: {examples(absent)}. They have too "
        "few images that are not copies or near-duplicates of each other",
    )

    other_classes = {}
    if "source" in found:
        other = without_private_images(found["source"], private, "source data")
        roles["source"] = divided(other, "source", {})["source"]
        other_classes["source"] = len(other.class_names)
    splits = Splits(roles, private.class_names, other_classes)
    if "public" not in found:
        return splits
    public = without_private_images(found["public"], private, "public data")
    amounts = {"test": data.test, "evaluator": classes.evaluator_images}
    if not classes.people:
        return with_public(splits, divided(public, "public", amounts), public.class_names)
    public, surplus = people.evened(people.pooled(public))
    theirs = divided(public, "public", amounts)
    theirs["public"] = people.with_surplus(theirs["public"], surplus)
    return with_public(splits, theirs, public.class_names)


def _largest_private(everyone: Collection, protocol: Protocol) -> tuple[Collection, Protocol]:
    """Order the people by their number of images, and settle how many are private."""
    classes = protocol.classes
    assert not isinstance(classes.private, list)
    count = people.private_count(everyone, classes.private, classes.public_data is not None)
    settled = classes.model_copy(update={"private": count})
    return people.largest_first(everyone), protocol.model_copy(update={"classes": settled})


def _class_sets(protocol: Protocol, names: Sequence[str]) -> tuple[list[int], list[int]]:
    """The private classes, and the public ones of the same data set."""
    classes = protocol.classes
    ours = _indices(classes.private, names, range(len(names)))
    require(len(ours) >= 2, "Training needs at least two classes: give one folder per class")
    return ours, [] if classes.public_data is not None else _public_classes(protocol, names, ours)


def _public_classes(protocol: Protocol, names: Sequence[str], ours: list[int]) -> list[int]:
    taken = set(ours)
    free = [index for index in range(len(names)) if index not in taken]
    theirs = _indices(protocol.classes.public, names, free)
    shared = [names[index] for index in theirs if index in taken]
    require(not shared, f"These classes are both private and public: {examples(shared)}")
    return theirs


def _indices(wanted: Classes | None, names: Sequence[str], among: Sequence[int]) -> list[int]:
    dry = dry_run.CURRENT.get()
    if dry and dry.downloads and dry.unpacked and isinstance(wanted, list):
        wanted = len(wanted)  # The names of the classes come with the download.
    return class_indices(wanted or len(among), names, among)


def _limit(
    protocol: Protocol, class_sets: Callable[[Sequence[str]], Sequence[Sequence[int]]]
) -> Limit | None:
    """`data.limit`, for each of the sets of classes that will be divided."""
    most, seed = protocol.data.limit, protocol.data.split_seed
    if most is None:
        return None
    return lambda labels, keys: within_limit(
        labels, keys, class_sets(labels.class_names), most, seed
    )


def _alike(reader: Reader, like: Collection, limit: Limit | None) -> Reader:
    """A reader that gives a second data set the shape of the first."""
    channels, height, width = like.images.shape
    geometry = Geometry(channels=channels, exact=(height, width))
    return replace(reader, geometry=geometry, folders=None, limit=limit)

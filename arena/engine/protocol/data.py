"""From a protocol's data settings to the splits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from arena import dry_run
from arena.data.collection import Collection, Geometry
from arena.data.reading import Reader
from arena.data.room import Limit
from arena.data.splits import (
    Amount,
    Classes,
    Splits,
    class_indices,
    divide,
    select_classes,
    with_public,
    within_limit,
    without_private_images,
)
from arena.engine.protocol.schema import Protocol
from arena.errors import require
from arena.notices import examples


def load_splits(protocol: Protocol, source: Any, cache: Path | None) -> Splits:
    data, classes = protocol.data, protocol.classes
    limit = _limit(protocol, lambda names: _groups(protocol, names))
    reader = Reader(Geometry(data.size, data.channels), Path(data.root), cache, data.folders, limit)
    everything = reader.read(source)
    ours, theirs = _groups(protocol, everything.class_names)
    private = select_classes(everything, ours)
    public = select_classes(everything, theirs) if theirs else None
    if classes.public_data is not None:
        limit = _limit(protocol, lambda names: [_public_classes(protocol, names, [])])
        other = _alike(reader, everything, limit).read(classes.public_data, labelled=False)
        public = select_classes(other, _public_classes(protocol, other.class_names, []))

    # Validation comes first, so that it takes private images and leaves the other roles alone.
    amounts: dict[str, Amount] = {"validation": data.validation} if data.validation else {}
    amounts |= {"auxiliary": data.auxiliary, "test": data.test}
    if data.source_data is None:
        amounts["source"] = data.source
    if public is not None:
        amounts["evaluator"] = classes.evaluator_images
    from_test = ["auxiliary"] if data.auxiliary_from == "test" else []
    roles = divide(private, "private", amounts, data.split_seed, data.limit, from_test)
    present = set(roles["private"].labels.tolist())
    absent = [name for label, name in enumerate(private.class_names) if label not in present]
    require(not absent, f"No private training image is left for these classes: {examples(absent)}")

    other_classes = {}
    if data.source_data is not None:
        limit = _limit(protocol, lambda names: [range(len(names))])
        other = _alike(reader, everything, limit).read(data.source_data)
        other = without_private_images(other, private, "source data")
        roles["source"] = divide(other, "source", {}, data.split_seed, data.limit)["source"]
        other_classes["source"] = len(other.class_names)
    splits = Splits(roles, private.class_names, other_classes)
    if public is None:
        return splits
    public = without_private_images(public, private, "public data")
    amounts = {"test": data.test, "evaluator": classes.evaluator_images}
    divided = divide(public, "public", amounts, data.split_seed, data.limit)
    return with_public(splits, divided, public.class_names)


def _groups(protocol: Protocol, names: Sequence[str]) -> tuple[list[int], list[int]]:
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
    protocol: Protocol, groups: Callable[[Sequence[str]], Sequence[Sequence[int]]]
) -> Limit | None:
    """`data.limit`, for each of the groups of classes that will be divided."""
    most, seed = protocol.data.limit, protocol.data.split_seed
    if most is None:
        return None
    return lambda labels: within_limit(labels, groups(labels.class_names), most, seed)


def _alike(reader: Reader, like: Collection, limit: Limit | None) -> Reader:
    """A reader that gives a second data set the shape of the first."""
    channels, height, width = like.images.shape
    geometry = Geometry(channels=channels, exact=(height, width))
    return replace(reader, geometry=geometry, folders=None, limit=limit)

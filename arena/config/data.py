"""From a protocol's data settings to the splits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from arena.config.protocol import Protocol
from arena.data.collection import Collection, Geometry
from arena.data.reading import Reader
from arena.data.splits import (
    Amount,
    Splits,
    class_indices,
    divide,
    require_no_shared_image,
    select_classes,
    with_public,
)
from arena.errors import require
from arena.notices import examples


def load_splits(protocol: Protocol, source: Any, cache: Path | None) -> Splits:
    data, classes = protocol.data, protocol.classes
    reader = Reader(Geometry(data.size, data.channels), Path(data.root), cache)
    everything = reader.read(source)
    names = everything.class_names
    ours = class_indices(classes.private or len(names), names, range(len(names)))
    require(len(ours) >= 2, "Training needs at least two classes: give one folder per class")
    private = select_classes(everything, ours)
    public = _public(protocol, everything, ours, reader)

    # First, so that setting them aside takes private images and leaves every other role as it is.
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
        other = _read_alike(reader, data.source_data, everything, labelled=True)
        require_no_shared_image(private, other, "source data")
        roles["source"] = divide(other, "source", {}, data.split_seed, data.limit)["source"]
        other_classes["source"] = len(other.class_names)
    splits = Splits(roles, private.class_names, other_classes)
    if public is None:
        return splits
    require_no_shared_image(private, public, "public data")
    amounts = {"test": data.test, "evaluator": classes.evaluator_images}
    divided = divide(public, "public", amounts, data.split_seed, data.limit)
    return with_public(splits, divided, public.class_names)


def _public(
    protocol: Protocol, everything: Collection, ours: list[int], reader: Reader
) -> Collection | None:
    classes, taken = protocol.classes, set(ours)
    if classes.public_data is not None:
        everything, taken = _read_alike(reader, classes.public_data, everything, False), set()
    names = everything.class_names
    free = [index for index in range(len(names)) if index not in taken]
    theirs = class_indices(classes.public or len(free), names, free)
    shared = [names[index] for index in theirs if index in taken]
    require(not shared, f"These classes are both private and public: {examples(shared)}")
    return select_classes(everything, theirs) if theirs else None


def _read_alike(reader: Reader, source: str, like: Collection, labelled: bool) -> Collection:
    """A second data set, in the shape of the first."""
    channels, height, width = like.images.shape
    geometry = Geometry(channels=channels, exact=(height, width))
    return replace(reader, geometry=geometry).read(source, labelled)

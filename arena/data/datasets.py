"""Images that a Dataset of torch or of Hugging Face gives one by one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, SequentialSampler

from arena.api.images import Shape
from arena.data.class_names import Place, label_key, matched_by_name
from arena.data.collection import Collection, Geometry
from arena.data.depth import Depth
from arena.data.labels import Labels, interpret, number_classes
from arena.data.pixels import as_array, fit_all, fit_planes, picture_planes, stack_planes
from arena.data.room import MAX_BYTES, Limit, affordable, keys_of, require_room, room
from arena.errors import InputError, explain, require
from arena.notices import counted, examples
from arena.seeding import stream

_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "x")


def read_datasets(
    splits: Sequence[tuple[Any, bool]],
    geometry: Geometry,
    labelled: bool,
    limit: Limit | None = None,
) -> Collection:
    """Each split is a Dataset of images, pairs or dicts, with whether it is held out."""
    require(bool(splits), "The data set is empty")
    divisions = [_indexed(part) for part, _ in splits]
    places = [(dataset, index) for dataset in divisions for index in range(len(dataset))]
    depth, most = Depth(), room()

    def scaled(image: np.ndarray) -> np.ndarray:
        return fit_planes(image, (geometry.size, geometry.size)) if geometry.size else image

    images, targets, shapes = [], [], list[Shape]()
    whole = 0  # All images would take this many bytes if each were as large as the largest so far.
    for image, target in _items(places, geometry, depth):
        shape = (len(image), *geometry.size_for([])) if geometry.size else image.shape
        if not shapes and geometry.size and not limit:
            require_room(len(places), shape)
        shapes.append(shape)
        targets.append(target)
        # Images that are too many to hold are read again, once it is known which are wanted.
        if (whole := max(whole, len(places) * math.prod(shape))) <= most:
            images.append(scaled(image))
    require(len({shape[0] for shape in shapes}) == 1, "The images differ in their channels")
    counts, held_out = list(map(len, divisions)), [held for _, held in splits]
    labels = _labels(counts, held_out, places, targets, labelled)
    size = geometry.size_for([(shapes[row][1], shapes[row][2]) for row in labels.rows.tolist()])
    shape = (geometry.channels or shapes[0][0], *size)
    rescaled = depth.settle()

    def read_again(wanted: Labels) -> Iterator[np.ndarray]:
        # Every item is read, so that a random transform gives each the pixels that it had before.
        rows = set(wanted.rows.tolist())
        for row, (image, _) in enumerate(_items(places, geometry, depth)):
            if row in rows:
                yield fit_planes(image, size)

    keys = partial(keys_of, read_again(labels), geometry.channels)
    labels = affordable(labels, shape, limit, keys, early=whole > MAX_BYTES)
    if rescaled or whole > most:
        images = list(read_again(labels))
    else:
        images = [images[row] for row in labels.rows.tolist()]
    return labels.on(fit_all(images, size, geometry.channels))


def in_order(source: Any) -> list[tuple[Any, bool]]:
    """Any Dataset after the first is held out."""
    # `random_split` gives a list of Datasets; any other list is itself a data set.
    listed = isinstance(source, list) and all(
        isinstance(part, Dataset | DataLoader) or hasattr(part, "features") for part in source
    )
    parts = source if listed or isinstance(source, tuple) else [source]
    return [(part, number > 0) for number, part in enumerate(parts)]


def _indexed(part: Any) -> Any:
    # A loader with any other sampler may serve only some of its Dataset.
    if (
        isinstance(part, DataLoader)
        and type(part.batch_sampler) is BatchSampler
        and type(part.batch_sampler.sampler) in (RandomSampler, SequentialSampler)
    ):
        part = part.dataset
    require(
        hasattr(part, "__len__") and hasattr(part, "__getitem__") and not isinstance(part, str),
        f"Cannot read images from a {type(part).__name__}; give a name, a path, arrays "
        "or a Dataset with a length",
    )
    try:
        count = len(part)
    except Exception as error:
        raise InputError(f"The data set has no length: {explain(error)}") from error
    require(count > 0, "The data set is empty")
    return part


def _items(
    places: Sequence[Place], geometry: Geometry, depth: Depth
) -> Iterator[tuple[np.ndarray, Any]]:
    with stream("data"):  # Random transforms must not make each run a new data set.
        for dataset, index in counted(places, len(places), "Reading images"):
            try:
                found = _image_and_label(dataset, index, geometry.channels or 3, depth)
            except Exception as error:  # The Dataset is the user's code.
                cause = error if isinstance(error, InputError) else explain(error)
                raise InputError(f"Item {index} of the data set: {cause}") from error
            yield found


def _image_and_label(
    dataset: Any, index: int, channels: int, depth: Depth
) -> tuple[np.ndarray, Any]:
    item = dataset[index]
    cure = "wrap the data set in one that returns (image, label), with a PIL image or a tensor"
    if isinstance(item, Mapping):
        pictures = [key for key, value in item.items() if isinstance(value, Image.Image)]
        keys = [key for key in _IMAGE_KEYS if key in item] or pictures * (len(pictures) == 1)
        require(bool(keys), f"it is a dict of {examples(list(item))}; {cure}")
        item = item[keys[0]], item.get(label_key(item, dataset))
    image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
    if isinstance(image, Image.Image):
        return picture_planes(image, channels, depth), label
    values = as_array(image)
    require(values.ndim > 0, f"its image is of type {type(image).__name__}; {cure}")
    return depth.to_bytes(stack_planes(values[None])[0]), label


def _labels(
    counts: list[int], held_out: list[bool], places: list[Place], targets: list[Any], labelled: bool
) -> Labels:
    parts = [targets[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
    given = [part if any(label is not None for label in part) else None for part in parts]
    classes, attributes = interpret(given, counts, labelled)
    classes, names = matched_by_name(places, classes)
    tested = np.repeat(held_out, counts).tolist()
    return number_classes(classes, tested, names, attributes, labelled)

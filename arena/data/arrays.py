"""Images that are held in arrays."""

import numpy as np

from arena.data.bundles import Bundle
from arena.data.collection import Collection, Geometry
from arena.data.depth import Depth
from arena.data.labels import Labels, interpret, number_classes
from arena.data.pixels import fit_all, fit_planes, stack_planes
from arena.data.room import Limit, affordable, keys_of
from arena.errors import InputError, require
from arena.notices import counted


def read_arrays(
    bundle: Bundle, geometry: Geometry, labelled: bool, limit: Limit | None = None
) -> Collection:
    depth, stacks = Depth(), []
    for part in bundle.parts:
        try:
            stack = stack_planes(part.images)
            stacks.append((stack, depth.measure(stack)))
        except InputError as error:
            raise InputError(f"{part.name} has shape {part.images.shape}: {error}") from error
    depth.settle()
    labels = _labels(bundle, labelled)
    everything = [depth.to_bytes(image, top) for stack, top in stacks for image in stack]
    images = [everything[row] for row in labels.rows.tolist()]
    require(len({len(image) for image in images}) == 1, "the images differ in their channels")
    size = geometry.size_for([(image.shape[1], image.shape[2]) for image in images])
    shape = (geometry.channels or len(images[0]), *size)

    def keys() -> np.ndarray:
        scaled = (fit_planes(one, size) for one in counted(images, len(images), "Choosing images"))
        return keys_of(scaled, geometry.channels)

    greatly_enlarged = size[0] >= 4 * max(image.shape[1] for image in images)
    labels = affordable(labels, shape, limit, keys, early=greatly_enlarged)
    chosen = [everything[row] for row in labels.rows.tolist()]
    return labels.on(fit_all(chosen, size, geometry.channels))


def _labels(bundle: Bundle, labelled: bool) -> Labels:
    for part in bundle.parts:
        if part.labels is not None:
            require(
                part.labels.shape[:1] == part.images.shape[:1],
                f"the labels of {part.name} have shape {part.labels.shape}; expected one label "
                f"for each of {len(part.images)} images",
            )
    counts = [len(part.images) for part in bundle.parts]
    classes, attributes = interpret([part.labels for part in bundle.parts], counts, labelled)
    if (given := bundle.attributes) is not None:
        require(
            given.ndim == 2 and len(given) == len(classes) and given.dtype.kind in "biuf",
            f"attributes must be numbers, in a row for each of {len(classes)} images",
        )
        attributes = given > 0 if attributes is None else np.hstack([attributes, given > 0])
    names = None
    if bundle.class_names is not None:
        listed = bundle.class_names.ravel().tolist()
        names = [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in listed]
    held_out = np.repeat([part.held_out for part in bundle.parts], counts).tolist()
    return number_classes(classes, held_out, names, attributes, labelled)

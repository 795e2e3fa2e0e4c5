"""Matching the classes of several Datasets by name."""

from bisect import bisect_right
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from arena.data.labels import Label
from arena.notices import examples, notice

Place = tuple[Any, int]
"""A place is a Dataset and an index in it."""


def _origin(dataset: Any, index: int) -> Place:
    """Follow an item through torch's wrappers to the Dataset that holds it."""
    if type(dataset) is Subset:
        return _origin(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        index %= len(dataset)
        part = bisect_right(dataset.cumulative_sizes, index)
        return _origin(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _class_columns(dataset: Any) -> dict[str, list[str]]:
    """Return the class names in each `ClassLabel` column of a Hugging Face Dataset."""
    features = getattr(dataset, "features", None)
    columns = features.items() if isinstance(features, Mapping) else ()
    return {key: kind.names for key, kind in columns if hasattr(kind, "names")}


def label_key(keys: Container[Any], dataset: Any) -> str | None:
    """Find the key under which an item that is a dict holds its label."""
    usual = ("label", "labels", "fine_label", "target", "class", "y")
    return next((key for key in (*usual, *_class_columns(dataset)) if key in keys), None)


def _class_names(dataset: Any) -> list[str]:
    if columns := _class_columns(dataset):
        return columns.get(label_key(dataset.features, dataset) or "", [])
    names = getattr(dataset, "classes", None)
    if isinstance(names, Mapping):
        names = [names.get(index, index) for index in range(len(names))]
    return list(map(str, names)) if isinstance(names, list | tuple | np.ndarray) else []


def matched_by_name(
    places: Sequence[Place], labels: Sequence[Label]
) -> tuple[list[Label], list[str] | None]:
    """Number labels as the first Dataset does, since each ImageFolder numbers its own classes."""
    origins = [_origin(*place) for place in places]
    names, renumbering = _class_names(origins[0][0]), {}
    first = list(names)
    for key, dataset in {id(dataset): dataset for dataset, _ in origins}.items():
        own = _class_names(dataset)
        if not first or not own or own == first:
            continue
        if set(own).isdisjoint(first):
            notice(f"The classes {examples(own)} are taken, in order, for {examples(first)}")
            continue
        number = {name: index for index, name in enumerate(dict.fromkeys(names + own))}
        names = list(number)
        renumbering[key] = {index: number[name] for index, name in enumerate(own)}

    def matched(label: Label, dataset: Any, index: int) -> Label:
        if label == -1 and _class_columns(dataset):  # Hugging Face hides test labels this way.
            return None
        if id(dataset) not in renumbering or not isinstance(label, int):
            return label
        # A label that `target_transform` has changed no longer counts the Dataset's own classes.
        changed = getattr(dataset, "target_transform", None) and hasattr(dataset, "targets")
        if changed and dataset.targets[index] != label:
            return label
        return renumbering[id(dataset)].get(label, label)

    labels = [matched(label, *origin) for label, origin in zip(labels, origins, strict=True)]
    named = all(0 <= label < len(names) for label in labels if isinstance(label, int))
    return labels, names if named else None

"""Turning labels of any form into classes or attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arena.api.images import Images
from arena.data.collection import UNLABELLED, Collection
from arena.data.pixels import as_array
from arena.errors import InputError, require
from arena.notices import notice

Label = int | str | None
_WHOLE_OR_NAMES = "the labels must be whole numbers or names"


@dataclass(frozen=True)
class Labels:
    """This is all that is known of a data set without its pixels."""

    rows: Tensor
    """A row is an image's position in the source."""
    indices: Tensor
    class_names: tuple[str, ...]
    held_out: Tensor
    attributes: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: Tensor) -> "Labels":
        return replace(
            self,
            rows=self.rows[kept],
            indices=self.indices[kept],
            held_out=self.held_out[kept],
            attributes=None if self.attributes is None else self.attributes[kept],
        )

    def on(self, pixels: Tensor, files: Sequence[Path] = ()) -> Collection:
        images = Images(pixels, self.indices, self.attributes)
        own = [files[row] for row in self.rows.tolist()] if files else ()
        return Collection(images, self.class_names, self.held_out, own)


def interpret(
    parts: Sequence[np.ndarray | list[Any] | None], counts: Sequence[int], labelled: bool
) -> tuple[list[Label], np.ndarray | None]:
    """Find each image's class and attributes, given the labels of each part of a data set."""
    known = np.repeat([part is not None for part in parts], counts)
    nothing: list[Label] = [None] * len(known)
    if not known.any():
        return nothing, None
    try:
        given = [_table(part) for part in parts if part is not None]
        require(
            len({(part.dtype.kind in "biuf", part.shape[1]) for part in given}) == 1,
            "the labels are not all of one kind",
        )
        table = np.concatenate(given)
        if _is_one_hot(table):
            table = table.argmax(axis=1)[:, None]
        if not labelled and _are_attributes(table):
            attributes = np.zeros((len(known), table.shape[1]), bool)
            attributes[known] = table >= 0.5
            return nothing, attributes
        classes = iter(_classes(table))
    except InputError as error:
        if labelled:
            raise
        notice(f"The labels are not used: {error}")
        return nothing, None
    return [next(classes) if has else None for has in known], None


def _table(labels: np.ndarray | list[Any]) -> np.ndarray:
    """Bring an array of labels, or a Dataset's list of them, to one row for each image."""
    if isinstance(labels, list):
        rows = [as_array(label).squeeze() for label in labels if label is not None]
        forms = {(row.dtype.kind in "biuf", row.shape) for row in rows}
        require(
            len(rows) == len(labels) and len(forms) == 1,
            "the labels are not all of one kind; give one class for each image",
        )
        labels = as_array(rows)
    require(
        labels.size > 0 and labels[:1].squeeze().ndim <= 1,
        f"each label has shape {labels.shape[1:]}; give one class for each image",
    )
    require(labels.dtype.kind in "biufSUOT", _WHOLE_OR_NAMES)
    return labels.reshape(len(labels), -1)


def _are_attributes(table: np.ndarray) -> bool:
    """Attributes say yes or no in each of several columns. Both -1 and NaN mean no."""
    return table.shape[1] > 1 and table.dtype.kind in "biuf" and not (abs(table) > 1).any()


def _is_one_hot(table: np.ndarray) -> bool:
    if not _are_attributes(table):
        return False
    return bool(np.isin(table, (0, 1)).all() and (table.sum(axis=1) == 1).all())


def _classes(table: np.ndarray) -> list[Label]:
    require(
        table.shape[1] == 1,
        f"each image has {table.shape[1]:,} labels, and they are not one-hot; give one class "
        "for each image",
    )
    column = table[:, 0]
    if column.dtype.kind == "f":
        whole = np.isfinite(column).all() and np.array_equal(column, column.round())
        require(bool(whole), _WHOLE_OR_NAMES)
        return [int(value) for value in column.tolist()]
    labels = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in column.tolist()]
    require(
        any(all(isinstance(label, kind) for label in labels) for kind in (int, str)),
        _WHOLE_OR_NAMES,
    )
    return labels


def number_classes(
    labels: Sequence[Label],
    held_out: Sequence[bool],
    class_names: Sequence[str] | None,
    attributes: np.ndarray | None,
    labelled: bool,
) -> Labels:
    """Number the classes in the order of their labels. A test part may lack labels."""
    values: list[Label] = [*sorted({label for label in labels if label is not None})]
    rows = list(range(len(labels)))
    if labelled and values and None in labels:
        rows = [row for row in rows if labels[row] is not None]
        require(
            all(test for label, test in zip(labels, held_out, strict=True) if label is None),
            "the training images have no labels, though others do",
        )
        notice(f"Left out {len(labels) - len(rows):,} test images that have no labels")
    elif None in labels:
        values.append(None)

    def name(value: Label) -> str:
        if class_names is None or not isinstance(value, int):
            return UNLABELLED if value is None else str(value)
        require(0 <= value < len(class_names), f"the label {value} has no class name")
        return class_names[value]

    index = {value: number for number, value in enumerate(values)}
    return Labels(
        rows=torch.tensor(rows),
        indices=torch.tensor([index[labels[row]] for row in rows]),
        class_names=tuple(map(name, values)),
        held_out=torch.tensor(held_out)[rows],
        attributes=None if attributes is None else torch.from_numpy(attributes[rows]),
    )

"""Which arrays of an `.npz` file, a dict or a tuple are images, and which are their labels."""

import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from arena.data.parts import part_name
from arena.data.pixels import as_array
from arena.data.room import room
from arena.errors import InputError, require
from arena.notices import examples, notice

# Each word for images maps to the word that their labels are likeliest to have.
_ROLES = {"images": "labels", "x": "y", "arr0": "arr1", "image": "label"}


@dataclass(frozen=True)
class Part:
    name: str
    images: np.ndarray
    labels: np.ndarray | None
    held_out: bool


@dataclass(frozen=True)
class Bundle:
    parts: list[Part]
    class_names: np.ndarray | None = None
    attributes: np.ndarray | None = None


def from_npz(path: Path) -> Bundle:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require(size <= room(), f"it unpacks to over {room() / 2**30:.3g} GiB, the limit")
        with np.load(path, allow_pickle=False) as arrays:
            return _by_name(list(arrays), arrays.__getitem__)
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(str(error.strerror)) from error
    except Exception as error:  # zipfile, zlib and numpy's header parser each have their own.
        if "Object arrays" in str(error):
            raise InputError(
                "Object arrays are never unpickled. Save images of one size as numpy.stack(images) "
                "and names as labels.astype(str), or put the images in one folder per class"
            ) from error
        raise InputError(
            f"it is damaged, or not an .npz file ({error}). Copy it again, or save it again with "
            "numpy.savez"
        ) from error


def names_arrays(source: Any) -> bool:
    """Tell whether this is a dict with a key such as `images` or `train_x`."""
    words = [*_ROLES, *_ROLES.values()]
    keys = map(_spelt, source) if isinstance(source, Mapping) else ()
    return any(_part_of(key, role) is not None for key in keys for role in words)


def from_splits(splits: Sequence[tuple[Any, bool]]) -> Bundle | None:
    """Join the splits, or return None unless every one is made of arrays."""
    bundles = [bundle for split, _ in splits if (bundle := from_python(split))]
    if len(bundles) < len(splits):
        return None
    if len(bundles) == 1:
        return bundles[0]
    parts = [
        replace(part, held_out=held_out)
        for bundle, (_, held_out) in zip(bundles, splits, strict=True)
        for part in bundle.parts
    ]
    marks = [bundle.attributes for bundle in bundles if bundle.attributes is not None]
    require(len({one.shape[1:] for one in marks}) <= 1, "the splits differ in their attributes")
    return Bundle(parts, bundles[0].class_names, np.vstack(marks) if marks else None)


def from_python(source: Any) -> Bundle | None:
    """Return None for a source that is not made of arrays, since it may be a Dataset."""
    if isinstance(source, Mapping):
        return _by_name(list(source), source.__getitem__)
    if _is_array(source):
        return _by_position([source])
    if not isinstance(source, tuple | list) or not source:
        return None
    if isinstance(source, list):  # It holds images, unless one of its arrays cannot be an image.
        are_parts = all(map(_is_array, source)) and any(one.ndim in (1, 4) for one in source)
        return _by_position(source) if are_parts and len(source) <= 6 else None
    if _is_array(source[0]):
        return _by_position(source)
    if all(isinstance(one, tuple) and len(one) == 2 and _is_array(one[0]) for one in source):
        return _in_pairs([(as_array(images), as_array(labels)) for images, labels in source])
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)


def _in_pairs(pairs: Sequence[tuple[np.ndarray, np.ndarray | None]]) -> Bundle:
    return Bundle([Part("test images" if i else "images", *p, i > 0) for i, p in enumerate(pairs)])


def _by_position(values: Sequence[Any]) -> Bundle:
    arrays = list(map(as_array, values))
    stacks = [one for one in arrays if one.ndim > 2 and one.shape[1:] == arrays[0].shape[1:]]
    labels = [one for one in arrays if one.ndim in (1, 2)]
    # Shapes tell (X, y, X_test, y_test) from scikit-learn's (X, X_test, y, y_test).
    if 2 * len(stacks) == 2 * len(labels) == len(arrays):
        return _in_pairs(list(zip(stacks, labels, strict=True)))
    if len(arrays) > 2:
        notice(f"Only the first two of {len(arrays):,} arrays are used, as images and labels")
    has_labels = len(values) > 1 and values[1] is not None
    return _in_pairs([(arrays[0], arrays[1] if has_labels else None)])


def _spelt(key: Any) -> str:
    return re.sub(r"[\W_]", "", str(key).lower())


def _part_of(key: str, role: str) -> str | None:
    """Return the rest of a key with this role: "valid" for `x_valid` or `validX`, "" for `x`."""
    for rest in (key.removeprefix(role), key.removesuffix(role)):
        if rest != key and (not rest or ((name := part_name(rest)) and not name.rest)):
            return rest
    return None


def _by_name(keys: Sequence[Any], load: Callable[[Any], Any]) -> Bundle:
    spelt = {_spelt(key): key for key in keys}
    unused = dict.fromkeys(keys)

    def take(*names: str) -> np.ndarray | None:
        key = next((spelt[name] for name in names if name in spelt), None)
        unused.pop(key, None)
        return None if key is None or (value := load(key)) is None else as_array(value)

    found = [
        (key, role, part)
        for role in _ROLES
        for key in sorted(spelt)
        if (part := _part_of(key, role)) is not None
    ]
    parts = []
    # Training comes first and testing last, whatever the order of the keys.
    for key, role, part in sorted(found, key=lambda f: (_held_out(f[2]), "test" in f[2], f[2])):
        words = (_ROLES[role], *_ROLES.values())
        if (images := take(key)) is not None:
            labels = take(*(name for word in words for name in (word + part, part + word)))
            parts.append(Part(str(spelt[key]), images, labels, _held_out(part)))
    require(
        bool(parts),
        f"found {examples(keys, 20) or 'nothing'}; name the arrays images and labels, or x_train, "
        "y_train, x_test and y_test",
    )
    bundle = Bundle(parts, take("classnames"), take("attributes"))
    if unused:
        notice(f"These arrays are not used: {examples(list(unused), 20)}")
    return bundle


def _held_out(part: str) -> bool:
    return (name := part_name(part)) is not None and name.held_out

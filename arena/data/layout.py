"""Which folders are splits, and which hold the classes."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Literal

from arena.data.parts import part_name
from arena.data.walking import Folder
from arena.errors import require
from arena.notices import examples, notice

TopFolders = Literal["auto", "classes", "splits"]
_ANNOTATION_FILES = {".txt", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".csv", ".cache"}
_IMAGES = re.compile(r"(jpeg)?images?|imgs?|leftimg8bit", re.IGNORECASE)
_MASKS = re.compile(
    r"masks?|labels?|annotations?|segmentation.*|gt(fine)?|ground.?truth", re.IGNORECASE
)


def without_annotations(folder: Folder, labelled: bool) -> Folder:
    """Leave out folders of annotation files and, unless classes are needed, of masks."""
    beside_images = any(_IMAGES.fullmatch(f.name) or part_name(f.name) for f in folder.folders)
    kept = []
    for inner in folder.folders:
        others = {file.suffix.lower() for below in inner.tree() for file in below.other_files}
        if not inner.images_below():
            if not (beside_images and others and others <= _ANNOTATION_FILES):
                kept.append(inner)
        elif beside_images and not labelled and _MASKS.fullmatch(inner.name):
            notice(f"Left out {inner.path}, which is taken to hold masks")
        else:
            kept.append(without_annotations(inner, labelled))
    return replace(folder, folders=kept)


def find_splits(root: Folder, top: TopFolders | None) -> list[Folder]:
    """The training splits come first. `top` is None where the command has no key to set it."""
    while len(root.folders) == 1 and not root.images and root.folders[0].folders:
        root = root.folders[0]  # An archive may unpack into a folder of its own.
    if top == "splits" and root.folders:
        return _splits(root, top)
    if top in ("auto", None):
        shared = _shared_subfolders(root.folders)
        if _named_as_splits(root.folders, alike=bool(shared)):
            return _splits(root, top)
        if shared and all(folder.folders for folder in root.folders):
            notice(
                f"Warning: {examples([folder.name for folder in root.folders])} are read as "
                f"classes, but may be splits, since each holds {examples(shared)}. Give just one "
                f"of these folders, or rename them train and test{_keys(top)}"
            )
    return [root]


def _keys(top: TopFolders | None) -> str:
    return ", or choose with data.folders=splits or data.folders=classes" if top else ""


def _unwrapped(folder: Folder, classes: Container[str] = ()) -> Folder:
    """Descend to the inner folder of a split such as `train/train`."""
    while len(folder.folders) == 1 and not folder.images:
        (inner,) = folder.folders
        if inner.name in classes or not (inner.folders or part_name(inner.name)):
            break
        folder = inner
    return folder


def _shared_subfolders(folders: Sequence[Folder]) -> list[str]:
    """List the folders' subfolders, if they hold several and mostly the same ones."""
    held = [{inner.name for inner in _unwrapped(folder).folders} for folder in folders]
    held = sorted(filter(None, held), key=len)
    if len(held) < 2 or len(held[-1]) < 2:
        return []
    return sorted(held[-1]) if all(2 * len(one & held[-1]) > len(one) for one in held) else []


def _named_as_splits(folders: Sequence[Folder], alike: bool) -> bool:
    names = [name for folder in folders if (name := part_name(folder.name))]
    training, testing = ({n.rest for n in names if n.held_out == test} for test in (False, True))
    # `seg_train` and `seg_test` belong together; `bullet_train` and `test_tube` do not.
    if training & testing:
        return True
    if training and testing:
        return alike or (len(names) == len(folders) and any(f.folders for f in folders))
    return alike and any(name.certain for name in names)


def _splits(root: Folder, top: TopFolders | None) -> list[Folder]:
    require(
        not root.images,
        f"These images are in neither train nor test: {examples(root.images)}. Move them",
    )
    names = {folder: part_name(folder.name) for folder in root.folders}
    training = [_unwrapped(f) for f, name in names.items() if name and not name.held_out]
    testing = [folder for folder, name in names.items() if name and name.held_out]
    others = [_unwrapped(f) for f, name in names.items() if not name and f.images_below()]
    if top != "splits" and training and testing:
        # Only images that plainly lack the classes that the others have can be left aside.
        has_classes = any(folder.folders for folder in training)
        unclear = [folder.path for folder in others if folder.folders or not has_classes]
        require(
            not unclear,
            f"Beside the train and test folders lie {examples(unclear)}. Move them away, give "
            f"just one folder, or put train or test in their names{_keys(top)}",
        )
    classes = {inner.name for folder in training + others for inner in folder.folders}
    return training + others + [replace(_unwrapped(f, classes), held_out=True) for f in testing]

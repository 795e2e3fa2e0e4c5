"""The images of a folder, and their classes."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from arena.data.advice import TABLES, cures
from arena.data.collection import UNLABELLED
from arena.data.layout import TopFolders, find_splits, without_annotations
from arena.data.walking import Folder, require_each_once, walk
from arena.errors import InputError, require
from arena.notices import examples, notice

Classes = dict[str, list[Path]]
"""This maps each class to its files. Files without a class are under the empty name."""


@dataclass(frozen=True)
class Listing:
    """A listing holds image files that have not been decoded yet."""

    files: list[Path]
    labels: list[int]
    class_names: tuple[str, ...]
    held_out: list[bool]
    attributes: Tensor | None = None
    crop: int | None = None


def list_folder(
    root: Path, labelled: bool = True, top: TopFolders | None = "auto", output: Path | None = None
) -> Listing:
    """Unless `labelled`, images may also lie outside class folders, and then share one class."""
    tree = walk(root, output)
    splits = find_splits(without_annotations(tree, labelled), top)
    found = {split: _classes(split, labelled) for split in splits}
    require(bool(found), f"There is no image in {root}{_not_read(tree)}")
    if labelled:
        found = _with_labels(found)
    names = sorted({name for split, held in found.items() if not split.held_out for name in held})
    for split, classes in found.items():
        strays = sorted(set(classes) - set(names))
        require(
            not (labelled and strays),
            f"{split.path} has images of no training class: {examples(strays)}",
        )
        names += strays
    if skipped := [file for folder in tree.tree() for file in folder.other_files]:
        tables = [file for file in skipped if file.suffix.lower() in TABLES]
        require(
            not (labelled and tables and len(names) == 1),
            f"{root} has no class folders, but {examples(tables)}{cures(tables)}",
        )
        notice(f"Not read as images: {examples(skipped)}{cures(skipped)}")
    index = {name: label for label, name in enumerate(names)}
    rows = [
        (file, index[name], split.held_out)
        for split, classes in found.items()
        for name, files in classes.items()
        for file in files
    ]
    return Listing(
        files=[row[0] for row in rows],
        labels=[row[1] for row in rows],
        class_names=tuple(name or UNLABELLED for name in names),
        held_out=[row[2] for row in rows],
    )


def _not_read(folder: Folder) -> str:
    files = [file for inner in folder.tree() for file in inner.other_files]
    return f", only {examples([file.name for file in files])}{cures(files)}" if files else ""


def _classes(split: Folder, labelled: bool) -> Classes:
    require_each_once(split)
    if not split.folders or (split.images and not labelled):
        named = [("", split)]
    else:
        require(
            not split.images,
            f"These images are in no class folder: {examples(split.images)}. Move them",
        )
        named = [(folder.name, folder) for folder in split.folders]
    classes: Classes = {}
    for name, folder in named:
        files = folder.images_below()
        if not files:
            raise InputError(f"There is no image in {folder.path}{_not_read(folder)}")
        classes.setdefault(name, []).extend(files)
    return classes


def _with_labels(found: dict[Folder, Classes]) -> dict[Folder, Classes]:
    """Leave out splits such as a competition's `test` or `test/unknown`."""
    known = {name for split, held in found.items() if not split.held_out for name in held} - {""}
    kept = {}
    for split, classes in found.items():
        if known and len(classes) == 1 and known.isdisjoint(classes):
            notice(f"Left out {split.path}, whose images are in no folder of a known class")
        else:
            kept[split] = classes
    return kept

"""Reading images from a name, a path, arrays or Datasets."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from arena.api.dataset import Dataset
from arena.data.advice import cures
from arena.data.arrays import read_arrays
from arena.data.bundles import from_npz, from_python, from_splits, names_arrays
from arena.data.collection import Collection, Geometry
from arena.data.datasets import in_order, read_datasets
from arena.data.dealing import image_keys
from arena.data.decoding import read_listing
from arena.data.folders import Listing, list_folder
from arena.data.labels import Labels
from arena.data.layout import TopFolders
from arena.data.parts import named_splits
from arena.data.room import Limit
from arena.errors import InputError, explain, require, unknown
from arena.notices import notice
from arena.plugins.registry import registered
from arena.seeding import stream

DEFAULT_ROOT = "~/.cache/inversion-arena"


def is_public(source: Any) -> bool:
    """Whether this is one of the built-in, published data sets rather than the user's own."""
    named = registered(Dataset).get(source) if isinstance(source, str) else None
    return named is not None and named.__module__ == "arena.data.named"


@dataclass(frozen=True)
class Reader:
    geometry: Geometry
    root: Path = Path(DEFAULT_ROOT)
    cache: Path | None = None
    folders: TopFolders | None = "auto"
    """It is None where the command has no `data.folders`, so that no message offers that key."""
    limit: Limit | None = None

    def read(self, source: Any, labelled: bool = True) -> Collection:
        """Unless `labelled`, images need no class, and several labels each become attributes."""
        found = self._read(source, labelled)
        notice(found.summary())
        if self.limit is None:
            return found
        # This changes nothing where the limit had to choose while the images were read.
        images = found.images
        labels = Labels(torch.arange(len(images)), images.labels, found.class_names, found.held_out)
        return found[self.limit(labels, image_keys(images.pixels))]

    def _read(self, source: Any, labelled: bool) -> Collection:
        named = registered(Dataset)
        if isinstance(source, str) and source in named:
            source = named[source]()
        if isinstance(source, Dataset):
            source = self._load(source)
        if isinstance(source, str | Path):
            path = _existing(source)
            if path.is_dir():
                output = self.cache and self.cache.parent
                source = list_folder(path.resolve(), labelled, self.folders, output)
            else:
                try:
                    return read_arrays(from_npz(path), self.geometry, labelled, self.limit)
                except InputError as error:
                    raise InputError(f"Cannot use {path}: {error}") from error
        if isinstance(source, Listing):
            return read_listing(source, self.geometry, self.cache, self.limit)
        splits = [] if names_arrays(source) else named_splits(source)
        if (arrays := from_splits(splits) if splits else from_python(source)) is not None:
            return read_arrays(arrays, self.geometry, labelled, self.limit)
        return read_datasets(splits or in_order(source), self.geometry, labelled, self.limit)

    def _load(self, dataset: Dataset) -> Any:
        try:
            with stream("data"), redirect_stdout(sys.stderr):
                return dataset.load(self.root.expanduser())
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot load the data set: {explain(error)}") from error


def _existing(source: str | Path) -> Path:
    """A folder or an `.npz` file."""
    try:
        path = Path(source).expanduser()
        exists = path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot read {source}: {error}") from error
    if not exists:
        raise unknown("data set or path", str(source), registered(Dataset))
    require(
        path.is_dir() or (path.is_file() and path.suffix.lower() == ".npz"),
        f"{path} is neither a folder nor .npz{cures([path])}",
    )
    return path

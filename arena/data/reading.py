"""One door for every way of naming images."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from arena.contracts.dataset import Dataset
from arena.data.arrays import read_arrays, read_datasets, read_npz
from arena.data.collection import Collection, Geometry
from arena.data.decoding import read_listing
from arena.data.folders import Listing, list_folder
from arena.errors import InputError, explain, require, unknown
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

    def read(self, source: Any, labelled: bool = True) -> Collection:
        named = registered(Dataset)
        if isinstance(source, str) and source in named:
            source = named[source]()
        if isinstance(source, Dataset):
            source = self._load(source)
        if isinstance(source, str | Path):
            path = Path(source).expanduser()
            if not path.exists():
                raise unknown("data set or path", str(source), named)
            if not path.is_dir():
                require(path.suffix.lower() == ".npz", f"{path} is neither a folder nor .npz")
                return read_npz(path, self.geometry)
            source = list_folder(path.resolve(), labelled)
        if isinstance(source, Listing):
            return read_listing(source, self.geometry, self.cache)
        if isinstance(source, np.ndarray | Tensor):
            source = (source,)
        if isinstance(source, tuple) and isinstance(source[0], np.ndarray | Tensor):
            source = dict(zip(("images", "labels"), source, strict=False))
        if isinstance(source, Mapping):
            return read_arrays(source, self.geometry)
        divisions = source if isinstance(source, tuple) else (source,)
        require(
            all(hasattr(part, "__len__") and hasattr(part, "__getitem__") for part in divisions),
            f"Cannot read images from a {type(source).__name__}; give a name, a path, arrays "
            "or a torch Dataset with a length",
        )
        with stream("data"):  # Random transforms must not make each run a new data set.
            return read_datasets(divisions, self.geometry)

    def _load(self, dataset: Dataset) -> Any:
        try:
            with stream("data"), redirect_stdout(sys.stderr):
                return dataset.load(self.root.expanduser())
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot load the data set: {explain(error)}") from error

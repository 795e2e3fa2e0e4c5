"""The data set contract."""

from pathlib import Path
from typing import Any


class Dataset:
    """A data set that protocols can name."""

    def load(self, root: Path) -> Any:
        """Return a path, a torch Dataset, or a mapping of arrays with the keys of an `.npz` file.

        A `(train, test)` pair of torch Datasets keeps their division. `root` is the folder
        for downloads.
        """
        raise NotImplementedError

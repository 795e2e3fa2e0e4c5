"""A data set as it was read, before its images are given their roles."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from torch import Tensor

from arena.api.images import Images
from arena.notices import examples

UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class Collection:
    images: Images
    class_names: tuple[str, ...]
    held_out: Tensor
    """This marks the images of the data set's own test part."""
    files: Sequence[Path] = ()
    """If the images were read from a folder, this holds the file of each."""
    groups: Tensor | None = None
    """Copies and near-duplicates have the same number here, once they have been looked for."""

    def __getitem__(self, kept: Tensor) -> "Collection":
        groups = None if self.groups is None else self.groups[kept]
        return Collection(self.images[kept], self.class_names, self.held_out[kept], groups=groups)

    def summary(self) -> str:
        """Describe the data in one line, so that a user sees whether it was understood."""
        found = f"Found {len(self.images):,} images of {'×'.join(map(str, self.images.shape))}"
        if tested := int(self.held_out.sum()):
            found += f", {tested:,} of them for testing,"
        if self.class_names == (UNLABELLED,):
            marks = self.images.attributes
            attributes = "" if marks is None else f" and {marks.shape[1]:,} attributes"
            return f"{found} with no classes{attributes}"
        counts = self.images.labels.bincount(minlength=len(self.class_names)).tolist()
        classes = [
            f"{' '.join(name.split()):.24} ({count:,})"
            for name, count in zip(self.class_names, counts, strict=True)
        ]
        plural = "es" * (len(classes) > 1)
        return f"{found} in {len(classes):,} class{plural}: {examples(classes)}"


@dataclass(frozen=True)
class Geometry:
    """This is the shape that the images are brought to. They decide whatever is left open."""

    size: int | None = None
    channels: int | None = None
    largest_kept: int = 64
    largest_chosen: int = 64
    exact: tuple[int, int] | None = None

    def size_for(self, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """Images keep their height and width if all agree and are small. Others become square."""
        if self.exact:
            return self.exact
        if self.size is None and len(set(sizes)) == 1 and max(sizes[0]) <= self.largest_kept:
            return sizes[0]
        side = self.size or min(self.largest_chosen, median_low(map(min, sizes)))
        return side, side

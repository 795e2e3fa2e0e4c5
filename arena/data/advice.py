"""What to do about files that are not read."""

from collections.abc import Iterable
from pathlib import Path

TABLES = (".csv", ".tsv", ".xls", ".xlsx")
_CURES = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): (
        "Unpack the archive, and give its folder"
    ),
    (".heic", ".heif", ".avif", ".jxl", ".dcm"): "Convert such images to PNG or JPEG",
    TABLES: "Labels are not read from a table: move each image into a folder named for its class",
    (".npy", ".pt", ".pth", ".pkl", ".h5", ".hdf5", ".mat", ".parquet", ".arrow"): (
        "Save arrays with numpy.savez(file, images=..., labels=...), and give that file"
    ),
}


def cures(files: Iterable[Path]) -> str:
    """Return advice to append to a message that names these files."""
    found = {file.suffix.lower() for file in files}
    return "".join(f". {cure}" for suffixes, cure in _CURES.items() if found & set(suffixes))

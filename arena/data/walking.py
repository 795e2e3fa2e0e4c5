"""The tree of folders and image files below a path."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from arena.errors import InputError, require

_AVIF = ".avif" in Image.registered_extensions()  # Not every build of Pillow reads it.
FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP", "GIF", *["AVIF"] * _AVIF)
SUFFIXES = frozenset(
    (".png", ".jpg", ".jpeg", ".jfif", ".pgm", ".ppm", ".pbm", ".bmp", ".tif", ".tiff", ".webp")
) | {".gif", *[".avif"] * _AVIF}
MAX_DEPTH = 100
_CLUTTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"})
# These files mark the output folder or the store of an earlier run.
_OUR_FILES = ("cache/*.safetensors", "store/boards/*/board.json", "boards/*/board.json")


@dataclass(eq=False)
class Folder:
    path: Path
    real: Path
    """This is the path once links are followed."""
    folders: list["Folder"] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    held_out: bool = False

    @property
    def name(self) -> str:
        return _name(self.path)

    def tree(self) -> Iterator["Folder"]:
        yield self
        for inner in self.folders:
            yield from inner.tree()

    def images_below(self) -> list[Path]:
        return [image for folder in self.tree() for image in folder.images]


def _name(path: Path) -> str:
    # macOS stores accents decomposed; the same folder must give the same order everywhere.
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))


def walk(root: Path, output: Path | None = None) -> Folder:
    """List the tree, but skip clutter and what the arena wrote, such as the folder `output`."""
    try:
        return _walk(root, (), output and output.resolve())
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from error


def _walk(path: Path, above: tuple[Path, ...], output: Path | None) -> Folder:
    folder = Folder(path, path.resolve())
    loops = any(passed.is_relative_to(folder.real) for passed in above)
    require(not loops, f"The link {path} leads back to {folder.real}; remove it")
    require(len(above) < MAX_DEPTH, f"{path} lies over {MAX_DEPTH} folders deep, the limit")
    for entry in sorted(path.iterdir(), key=_name):
        name = entry.name.lower()
        is_image = entry.suffix.lower() in SUFFIXES and not name.startswith("._")
        if is_image and entry.is_file():
            folder.images.append(entry)
        elif name.startswith(".") or name in _CLUTTER:
            continue
        elif entry.is_dir():
            if entry.resolve() != output and not any(any(entry.glob(f)) for f in _OUR_FILES):
                folder.folders.append(_walk(entry, (*above, folder.real), output))
        elif not entry.exists():
            raise InputError(
                f"The link {entry} leads to {entry.readlink()}, which is missing; mend or remove it"
            )
        elif not name.startswith(("readme", "license", "licence")):
            folder.other_files.append(entry)
    return folder


def require_each_once(top: Folder) -> None:
    """A folder that links bring in twice would give its images two classes."""
    seen: dict[Path, Path] = {}
    for folder in top.tree():
        first = seen.setdefault(folder.real, folder.path)
        require(first == folder.path, f"{first} and {folder.path} are one folder; remove the link")

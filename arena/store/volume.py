"""The store's files: a folder or an S3-style URI, written atomically and checked when read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from arena.errors import InputError, StageError, require
from arena.hashing import digest
from arena.notices import without_passwords
from arena.store.atomic import Unwritable, private_mode, protect, replacing
from arena.store.folder import in_the_way
from arena.store.names import is_ours

FORMAT = 3
FOLDERS = ("stages", "checkpoints", "boards", "audits")
_MARKER = "format.json"


class StoreError(StageError):
    """The store cannot be read or written."""


class Volume:
    """Names are relative to the store and use forward slashes."""

    def __init__(self, location: str | Path) -> None:
        from pyarrow import fs

        self.location = str(location)
        self.is_local = "://" not in self.location
        self._fs: Any = fs.LocalFileSystem()
        self._root = Path(location).absolute().as_posix()
        if not self.is_local:
            try:
                self._fs, self._root = fs.FileSystem.from_uri(self.location)
            except (OSError, ValueError) as error:
                raise InputError(
                    without_passwords(f"Cannot open the store {self}: {error}")
                ) from error
            self.is_local = isinstance(self._fs, fs.LocalFileSystem)
        require(not (self.is_local and Path(self._root).is_file()), f"The store {self} is a file")

    @property
    def portable_location(self) -> str:
        """What another process, in another folder, passes to open the same store."""
        return self._root if self.is_local else self.location

    def __str__(self) -> str:
        return without_passwords(self.location)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Unwritable as error:
            raise StoreError(str(error)) from error
        except OSError as error:
            raise StoreError(f"Cannot {verb} the store {self}: {error}") from error

    def read(self, name: str) -> bytes | None:
        with (
            self._explained("read"),
            suppress(FileNotFoundError),
            self._fs.open_input_file(f"{self._root}/{name}") as file,
        ):
            return bytes(file.read())
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explained("write to"):
            if self.is_local:
                with replacing(Path(self._root, name), Path(self._root)) as draft:
                    draft.write_bytes(content)
            else:  # An object appears only once its upload is complete.
                with self._fs.open_output_stream(f"{self._root}/{name}") as file:
                    file.write(content)

    def remove(self, name: str) -> None:
        with self._explained("change"), suppress(FileNotFoundError):
            self._fs.delete_file(f"{self._root}/{name}")

    def listing(self, folder: str) -> dict[str, Any]:
        """The arena's own files below a folder, each with its `size` and `mtime`."""
        from pyarrow import fs

        selector = fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True, recursive=True)
        with self._explained("list"):
            found = self._fs.get_file_info(selector)
        files = {}
        for info in found:
            with suppress(UnicodeDecodeError):  # Such a name is not ours either.
                files[info.path[len(self._root) + 1 :]] = info
        return {name: info for name, info in files.items() if info.is_file and is_ours(name)}

    def read_json(self, name: str) -> Any:
        """The value, or None if the file is missing or damaged."""
        try:
            envelope = json.loads(self.read(name) or b"")
            version, value = envelope["format"], envelope["value"]
            if envelope["checksum"] != digest(version, value):
                return None
        except (ValueError, KeyError, TypeError):
            return None
        self._require_known(version)
        return value

    def write_json(self, name: str, value: Any) -> None:
        envelope = {"format": FORMAT, "checksum": digest(FORMAT, value), "value": value}
        self.write(name, json.dumps(envelope).encode())

    def check_format(self) -> int:
        version = 0  # Each record repeats its format, so a damaged marker is no matter.
        with suppress(ValueError, KeyError, TypeError):
            version = int(json.loads(self.read(_MARKER) or b"")["format"])
        self._require_known(version)
        return version

    def claim(self, force: bool) -> None:
        """Refuse a folder in which a user's own file has the marker's name."""
        is_store = self.check_format() or any(map(self.listing, FOLDERS))
        if not (force or is_store or self.read(_MARKER) is None):
            raise in_the_way([f"{self}/{_MARKER}"])

    def prepare(self) -> None:
        """Hide the store from other users, and mark it, so that an older arena leaves it alone."""
        if self.check_format() < FORMAT:
            self.write(_MARKER, json.dumps({"format": FORMAT}).encode())
        if self.is_local:
            with self._explained("write to"):
                protect(Path(self._root), [*FOLDERS, _MARKER], private_mode(Path(self._root)))

    def _require_known(self, version: int) -> None:
        if version > FORMAT:
            raise InputError(
                f"The store {self} has format {version}, and this arena reads up to format "
                f"{FORMAT}. Upgrade inversion-arena"
            )

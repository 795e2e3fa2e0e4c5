"""Writing into a user's folder. The arena replaces or removes only what it wrote there itself."""

import glob
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from arena.errors import InputError, require
from arena.hashing import checksum, digest
from arena.migration.files import written_earlier
from arena.notices import examples
from arena.store import atomic

Files = dict[str, bytes]
"""Contents, by their paths within a folder."""
BOOKKEEPING, PRIVATE_PICTURES = ".arena", "private-pictures"
_CHANGING = "any content"


@dataclass
class _Manifest:
    files: dict[str, list[str]]
    """The checksums that the arena's own file of each name can have."""
    editions: dict[str, str] = field(default_factory=dict)
    """What each set of files shows, so that it is not drawn twice."""


@dataclass(frozen=True)
class Folder:
    """Patterns are globs within the folder."""

    path: Path
    force: bool = False
    """Whether files that the arena did not write may be replaced."""
    private: bool = True
    """False leaves all but the private pictures as readable as the user's other files."""
    known: Sequence[str] = ()
    """Further files that are the arena's, such as those that a reference record names."""

    def claim(self, patterns: Iterable[str]) -> None:
        """Refuse, before any work, if someone else's file is where one of ours would go."""
        patterns = list(patterns)
        try:  # Taking the lock would leave a trace in a folder that is then refused.
            self._require_ours(patterns, self._manifest())
        except (InputError, FileNotFoundError):
            if not self._manifest_file.exists():
                raise
            with self._locked():  # Another command may have been writing.
                self._require_ours(patterns, self._manifest())

    def reserve(self, names: Sequence[str]) -> None:
        """Take these files, which then change in place, and hide all of ours from other users."""
        with self._locked():
            manifest, mode = self._manifest(), atomic.private_mode(self.path)
            self._require_ours(names, manifest)
            manifest.files |= {name: [_CHANGING] for name in names}
            self._save(manifest)
            if self._holds_only_ours(self.path, manifest):
                atomic.restrict(self.path.resolve(), mode)
                atomic.protect(self.path, ["*"], mode)
            else:  # The folder has other uses, so only our part of it is hidden.
                ours = [glob.escape(n) for n in manifest.files if self._is_ours(n, manifest)]
                atomic.protect(self.path, list(filter(_is_inside, ours)), mode)

    def holds(self, patterns: Sequence[str], edition: str) -> bool:
        """Whether this edition was the last written under these patterns, and is still whole."""
        manifest = self._manifest()
        own = [name for name in manifest.files if _matches(name, patterns)]
        is_last = manifest.editions.get(patterns[0]) == edition
        return is_last and all(self._is_ours(name, manifest) for name in own)

    def write(
        self, files: Mapping[str, bytes], replacing: Sequence[str] = (), edition: str = ""
    ) -> None:
        """Write all of these files or none, and remove our others that match `replacing`."""
        with self._locked():
            manifest = self._manifest()
            self._require_ours(list(map(glob.escape, files)), manifest)
            for path in (self.path / name for name in files):
                require(not path.is_dir(), f"{path} is a folder, where the arena needs a file")
            gone = [n for n in manifest.files if n not in files and _matches(n, replacing)]
            sums = {name: [checksum(content)] for name, content in files.items()}
            # If the process is killed, either generation of a file is still known as ours.
            both = {name: [*manifest.files.get(name, []), *own] for name, own in sums.items()}
            self._save(_Manifest(manifest.files | both))
            self._swap(files, [name for name in gone if self._is_ours(name, manifest)])
            manifest.files = {n: own for n, own in manifest.files.items() if n not in gone} | sums
            manifest.editions |= dict.fromkeys(replacing[:1], edition)
            self._save(manifest)

    def _swap(self, files: Mapping[str, bytes], gone: Sequence[str]) -> None:
        """Every old file leaves before a new one comes, and an interruption puts them back."""
        drafts, mode = self.path / BOOKKEEPING / "drafts", atomic.private_mode(self.path)
        shutil.rmtree(drafts, ignore_errors=True)
        atomic.make_private(drafts, mode)
        moves = [(self.path / name, drafts / f"old{n}") for n, name in enumerate([*files, *gone])]
        moves = [(old, aside) for old, aside in moves if old.exists() or old.is_symlink()]
        with ExitStack() as tidying:
            tidying.callback(shutil.rmtree, drafts, ignore_errors=True)
            for number, (name, content) in enumerate(files.items()):
                (draft := drafts / str(number)).write_bytes(content)
                self._make_room(name, draft, mode)
                moves.append((draft, self.path / name))
            with ExitStack() as undoing:
                for source, target in moves:
                    undoing.callback(_move_back, source, target)
                    source.replace(target)
                undoing.pop_all()

    def _make_room(self, name: str, draft: Path, mode: int) -> None:
        above, is_picture, _ = name.partition(f"{PRIVATE_PICTURES}/")
        if is_picture:
            atomic.protect(self.path / above / PRIVATE_PICTURES, ["*"], mode)
        if self.private or is_picture:
            atomic.make_private((self.path / name).parent, mode)
            atomic.restrict(draft, mode)
        else:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)

    def _require_ours(self, patterns: Sequence[str], manifest: _Manifest) -> None:
        above = {self.path / parent for pattern in patterns for parent in Path(pattern).parents}
        found = {name for one in patterns for name in glob.glob(one, root_dir=self.path)}  # noqa: PTH207
        foreign = [self.path / name for name in sorted(found) if not self._is_ours(name, manifest)]
        for path in sorted(above | {*self.path.parents}):
            require(not path.is_file(), f"{path} is a file, where the arena needs a folder")
        if foreign and not self.force:
            raise in_the_way(foreign)

    def _is_ours(self, name: str, manifest: _Manifest) -> bool:
        path, sums = self.path / name, manifest.files.get(name, [])
        if name in self.known or _CHANGING in sums:
            return True
        is_file = bool(sums) and path.is_file() and not path.is_symlink()
        return is_file and checksum(path.read_bytes()) in sums

    def _holds_only_ours(self, folder: Path, manifest: _Manifest) -> bool:
        return all(
            path.name in (BOOKKEEPING, ".gitignore")
            or (name := path.relative_to(self.path).as_posix()) in manifest.files
            or name in self.known
            or (path.is_dir() and not path.is_symlink() and self._holds_only_ours(path, manifest))
            for path in folder.iterdir()
        )

    @property
    def _manifest_file(self) -> Path:
        return self.path / BOOKKEEPING / "files.json"

    def _manifest(self) -> _Manifest:
        """Where it is missing or damaged, our files are recognised by their contents."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            seal, listed = json.loads(self._manifest_file.read_bytes())
            if seal == digest(listed):
                return _Manifest(**listed)
        earlier = written_earlier(self.path).items()
        return _Manifest({name: [checksum(own) if own else _CHANGING] for name, own in earlier})

    def _save(self, manifest: _Manifest) -> None:
        with atomic.replacing(self._manifest_file, self.path) as draft:
            draft.write_bytes(json.dumps([digest(listed := asdict(manifest)), listed]).encode())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Two commands may write to one folder at once."""
        with atomic.explaining(self.path):
            if not self.private:
                self.path.mkdir(parents=True, exist_ok=True)
            mode = atomic.private_mode(self.path)
            atomic.protect(self.path / BOOKKEEPING, ["*"], mode)
            with FileLock(self.path / BOOKKEEPING / "lock", mode=mode & atomic.FILE_BITS):
                yield


def in_the_way(paths: Sequence[object]) -> InputError:
    return InputError(
        f"The arena would replace {examples(paths, 10)}, which it did not write, or which has "
        "changed since. Move that away, name another folder, or give --force (in Python, "
        "force=True)"
    )


def _is_inside(name: str) -> bool:
    """A manifest may come from anyone, and must not lead out of its folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return _is_inside(name) and any(Path("/", name).match(f"/{one}") for one in patterns)


def _move_back(source: Path, target: Path) -> None:
    if not (source.exists() or source.is_symlink()):
        target.replace(source)

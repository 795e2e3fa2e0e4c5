"""Writing a local file so that readers see all of it or none of it, and strangers nothing."""

import errno
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_SUFFIX = ".draft"
OWNER, TEAM = 0o700, 0o2770
"""The modes of a private folder, and of one that its owner has given to a group."""
FILE_BITS = 0o666
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


class Unwritable(OSError):
    """A folder takes no more files. The message says what to do."""


def full_disk(place: object) -> Unwritable:
    return Unwritable(
        f"The disk that holds {place} is full. Make room (arena store --prune may help) and run "
        "the same command again"
    )


@contextmanager
def explaining(folder: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into an error that names the cure."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK:
            raise full_disk(folder) from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise Unwritable(
                f"Cannot write in {folder}: {error.strerror}. Make it writable, or name another "
                "folder with --out, --to or --set store=DIR"
            ) from error
        raise


def private_mode(root: Path) -> int:
    """What is written below `root` is its owner's alone, unless `root` is set up for a team."""
    return TEAM if root.is_dir() and stat.S_IMODE(root.stat().st_mode) == TEAM else OWNER


def restrict(path: Path, mode: int) -> None:
    with suppress(OSError):  # It may be a colleague's, or on a file system without modes.
        if not path.is_symlink():
            path.chmod(mode if path.is_dir() else mode & FILE_BITS)


def make_private(folder: Path, mode: int) -> None:
    """Create a folder, and any that are missing above it, with this mode."""
    for missing in reversed([one for one in (folder, *folder.parents) if not one.exists()]):
        missing.mkdir(OWNER, exist_ok=True)
        restrict(missing, mode)


def protect(folder: Path, patterns: list[str], mode: int) -> None:
    """Keep what these patterns match in a folder from other users, and out of git."""
    with explaining(folder):
        make_private(folder, mode)
        with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
            file.writelines(f"/{pattern}\n" for pattern in [*patterns, ".gitignore"])
            restrict(folder / ".gitignore", mode)
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        restrict(path, mode)


@contextmanager
def replacing(path: Path, root: Path) -> Iterator[Path]:
    """Yield a private path to write to, which then takes the place of `path`, below `root`."""
    draft, mode = path.with_name(f"{uuid.uuid4().hex}{DRAFT_SUFFIX}"), private_mode(root)
    with explaining(root):
        make_private(path.parent, mode)
        try:
            draft.touch(OWNER & FILE_BITS)
            yield draft
            restrict(draft, mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

"""Writing a local file so that readers see all of it or none of it."""

import errno
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_SUFFIX = ".draft"


class ReadOnly(PermissionError):
    """A folder refuses new files. The message says what to do."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path`."""
    draft = path.with_name(f"{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise ReadOnly(
            f"Cannot write in {path.parent}: {error.strerror}. Make it writable, or name another "
            "folder: --out DIR moves the output, and --set store=DIR the store"
        ) from error
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""Remarks and progress for the user. They go to standard error; results do not."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_FOLDERS = re.compile(
    r"""(?:file://|(?<![\w.:/…~)\]}<*+%-]))/(?=[\w.])(?:[^/\n'":,;]+/)*  # As on Unix.
    | \b[A-Z]:\\+(?:[^\\\n'":,;]+\\+)*  # As on Windows.
    """,
    re.VERBOSE,
)


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def without_passwords(text: str) -> str:
    """Remove the credentials that a URI can hold, before its host or in its query."""
    text = re.sub(r"(?<=://)[^\s/:@]*(:[^\s@]*)?@([^\s/@]*@)*", "", text)
    return re.sub(r"(?<=[?&])\w*(key|secret|token|password|sig)=[^\s&]*&?", "", text)


def without_paths(text: str, folder: str = "") -> str:
    """Make absolute paths relative to `folder` or the current one, or else cut them to a name."""
    here = re.escape(f"{folder or Path.cwd()}{os.sep}")
    return re.sub(_FOLDERS, "…/", re.sub(rf"(?<![\w./]){here}", "", text))


def examples(items: Sequence[object], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def counted(items: Iterable[T], total: int, activity: str, interval: float = 3.0) -> Iterator[T]:
    """Pass items through, saying how far along they are if that takes a while."""
    start = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last >= interval:
            left = duration((now - start) / done * (total - done))
            notice(f"{activity}: {done:,} of {total:,}, {left} left")
            last = now

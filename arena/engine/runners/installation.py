"""Telling one installation of the arena from another, without importing torch."""

import functools
from pathlib import Path

import arena
from arena.hashing import digest


@functools.cache
def installation() -> str:
    """The version and a hash of the source, since two checkouts may share a version number."""
    root = Path(arena.__file__).parent
    # In a checkout some folders are links, which a recursive pattern would not follow.
    files = sorted(path for depth in range(4) for path in root.glob("*/" * depth + "*.py"))
    source = digest([file.read_text(encoding="utf-8") for file in files])
    return f"{arena.__version__} (source {source[:8]})"

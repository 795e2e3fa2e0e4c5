"""Telling one installation of the arena from another, without importing torch."""

import functools
from pathlib import Path

import arena
from arena.hashing import digest


@functools.cache
def installation() -> str:
    """The version and a hash of the source, since two checkouts may share a version number."""
    root = Path(arena.__file__).parent
    files = sorted(
        [*root.glob("*.py"), *root.glob("*/*.py")], key=lambda p: p.relative_to(root).parts
    )
    source = digest([file.read_text(encoding="utf-8") for file in files])
    return f"{arena.__version__} (source {source[:8]})"

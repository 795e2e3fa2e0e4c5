"""Which files in a store are the arena's. All others are never read, counted or removed."""

import re

from arena.store.atomic import DRAFT_SUFFIX

CACHED_FILES = "[0-9a-f]" * 24 + ".safetensors"
"""The pattern of the decoded images in an output folder's cache."""
_KEY, _BOARD = "[0-9a-f]{24}", "boards/[0-9a-f]{12}"
_DRAFT = "[0-9a-f]{32}" + re.escape(DRAFT_SUFFIX)
_OURS = re.compile(
    rf"""
    stages/{_KEY}\.(json|diverged\.json|[0-9a-f]{{16}}\.safetensors)
    | audits/{_KEY}\.json
    | checkpoints/{_KEY}\.bin
    | {_BOARD}/(board|(entries|matches)/{_KEY})\.json
    | (stages|checkpoints|audits|{_BOARD}(/entries|/matches)?)/{_DRAFT}
    """,
    re.VERBOSE,
)


def is_ours(name: str) -> bool:
    """Whether the arena could have written a file of this name, relative to the store."""
    return _OURS.fullmatch(name) is not None

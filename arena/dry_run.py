"""A dry run, in which whatever would be downloaded or cached is made up instead."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from arena.seeding import stream_seed


@dataclass
class DryRun:
    downloads: dict[str, int] = field(default_factory=dict)
    """The bytes that a real run would fetch, by what they are."""
    unpacked: dict[str, int] = field(default_factory=dict)
    """The bytes of the images that it would unpack or cache."""
    made_up: bool = False
    """If so, no stage's key and no board's id is the real one."""
    undo: ExitStack = field(default_factory=ExitStack)
    """It clears the caches of this process that hold something made up."""

    def images(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """They are noise, since blank images would all be taken for copies of one."""
        self.made_up, self.unpacked[name] = True, math.prod(shape)
        return np.random.default_rng(stream_seed(name)).integers(0, 256, shape, np.uint8)


CURRENT: ContextVar[DryRun | None] = ContextVar("dry run", default=None)


@contextmanager
def running_dry() -> Iterator[DryRun]:
    dry = DryRun()
    with dry.undo:
        dry.undo.callback(CURRENT.reset, CURRENT.set(dry))
        yield dry

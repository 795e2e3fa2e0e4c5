"""Remembering a plugin's identity for as long as a tournament is being planned.

Its file may be edited meanwhile, and a serial run may change its globals. Neither may change the
keys of the stages that have finished.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")
Memory = dict[tuple[Any, Any], Any]
_memory: ContextVar[Memory | None] = ContextVar("memory", default=None)


@contextmanager
def remembering(memory: Memory | None) -> Iterator[None]:
    token = _memory.set(memory)
    try:
        yield
    finally:
        _memory.reset(token)


def is_remembering() -> bool:
    return _memory.get() is not None


def remembered(function: Callable[[K], V]) -> Callable[[K], V]:
    """Within `remembering`, the function repeats its first answer for each key."""

    @functools.wraps(function)
    def answer(key: K) -> V:
        if (memory := _memory.get()) is None:
            return function(key)
        if (function, key) not in memory:
            with remembering(None):
                memory[function, key] = function(key)
        first: V = memory[function, key]
        return first

    return answer

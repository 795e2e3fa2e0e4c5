"""Timing code while it takes only the first steps of each of its loops."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from arena.api.context import Context

MOST_SECONDS = 10.0
LOOP_SECONDS, MOST_STEPS = 0.05, 5
_GROWTH = 1.5

Operation = tuple[tuple[int, ...], object]
"""The loops that it runs in, by their number, and torch's operator."""


class TooLong(BaseException):
    """It is not an Exception, so that a plugin's own handlers let it through."""


class Meter(TorchDispatchMode):
    """It times each of torch's operations, and counts it for all the steps that it stands for.

    The clock is the thread's, so that other work on the machine does not count.
    """

    def __init__(self, most_steps: int = MOST_STEPS) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds: dict[Operation, float] = defaultdict(float)
        self.memory, self._before = 0, psutil.Process().memory_info().rss
        self._read: Counter[Operation] = Counter()
        self._written: Counter[Operation] = Counter()
        self._loops: tuple[int, ...] = ()
        self._most_steps, self._started, self._calls = most_steps, 0, 0
        self._weight, self._spent, self._is_first = 1.0, 0.0, True

    @contextmanager
    def running(self) -> Iterator[None]:
        # Defenses make contexts of their own, so handing one in would miss their loops.
        with patch.object(Context, "repeat", lambda _, count, **state: self._repeat(count)), self:
            yield

    def grows(self, operation: Operation, halved: "Meter") -> bool:
        """Whether it had clearly more values to work on than with half the images.

        Sizes decide this, since times are too noisy to tell.
        """
        sizes = ((self._read, halved._read), (self._written, halved._written))
        return any(ours[operation] > _GROWTH * theirs[operation] > 0 for ours, theirs in sizes)

    def _repeat(self, count: int) -> Iterator[int]:
        outer = loops, weight, _ = self._loops, self._weight, self._is_first
        self._started += 1
        self._loops, before = (*loops, self._started), self._spent
        try:
            yield from range(min(1, count))  # The first step sets things up, so it counts once.
            fitting = max(1, int(LOOP_SECONDS / max(self._spent - before, 1e-6)))
            if (timed := min(count - 1, self._most_steps, fitting)) > 0:
                self._weight, self._is_first = weight * (count - 1) / timed, False
                started = self._started
                yield from range(1, 1 + timed)
                self._started = started
        finally:
            self._loops, self._weight, self._is_first = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.thread_time()
        result = func(*args, **(kwargs or {}))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        took, operation = time.thread_time() - start, (self._loops, func)
        self.seconds[operation] += self._weight * took
        if self._is_first:
            self._read[operation] += _values(args)
            self._written[operation] += _values(result)
        self._spent, self._calls = self._spent + took, self._calls + 1
        if self._calls % 256 == 1:
            self.memory = max(self.memory, psutil.Process().memory_info().rss - self._before)
        if self._spent > MOST_SECONDS:
            raise TooLong
        return result


def _values(held: Any) -> int:
    """Only the first tensor counts, since those after it are usually weights."""
    if isinstance(held, list | tuple):
        return _values(held[0]) if held else 0
    return held.numel() if isinstance(held, torch.Tensor) else 0

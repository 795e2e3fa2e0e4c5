"""Which stage runs next, and what a failure takes with it."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable

from arena.engine.stages.stage import AnyStage

# Rough relative lengths, for starting the longest chains first and guessing the time left.
WEIGHT = {"train": 10, "prepare": 10, "attack": 3, "score": 1}
_FIRST = (-(2**31), 0)


class Schedule:
    def __init__(
        self,
        stages: Iterable[AnyStage],
        on_settled: Callable[[AnyStage, str | None], Iterable[AnyStage]],
    ) -> None:
        """`stages` are those still to run, parents first. `on_settled` returns any that follow."""
        self.open: dict[str, AnyStage] = {}
        self.on_settled = on_settled
        self.errors: dict[str, str] = {}
        self._children: dict[str, list[AnyStage]] = defaultdict(list)
        self._blockers: dict[str, set[str]] = {}
        self._priority: dict[str, tuple[int, int]] = {}
        self._ready: list[tuple[tuple[int, int], str]] = []
        self._add(list(stages))

    def _add(self, stages: list[AnyStage]) -> None:
        self.open |= {stage.key: stage for stage in stages}
        doomed = []
        for position, stage in reversed(list(enumerate(stages, len(self._priority)))):
            below = min((self._priority[c.key][0] for c in self._children[stage.key]), default=0)
            self._priority[stage.key] = (below - WEIGHT[stage.kind], position)
            self._blockers[stage.key] = {p.key for p in stage.parents if p.key in self.open}
            for parent in self._blockers[stage.key]:
                self._children[parent].append(stage)
            if errors := [self.errors[p.key] for p in stage.parents if p.key in self.errors]:
                doomed.append((stage, errors[0]))
            elif not self._blockers[stage.key]:
                self.offer(stage)
        for stage, error in doomed:
            if stage.key in self.open:
                self.settle(stage, error)

    def offer(self, stage: AnyStage) -> None:
        """Make a stage available, for the first time or for another try."""
        # A stage that ends a chain is short, and its result is what boards and planners wait for.
        ends = stage.kind == "score" and not self._children[stage.key]
        heapq.heappush(self._ready, (_FIRST if ends else self._priority[stage.key], stage.key))

    def take(self) -> AnyStage | None:
        return self.open[heapq.heappop(self._ready)[1]] if self._ready else None

    def settle(self, stage: AnyStage, error: str | None) -> None:
        del self.open[stage.key]
        if error is not None:
            self.errors[stage.key] = error
        self._add(list(self.on_settled(stage, error)))
        for child in self._children[stage.key]:
            self._blockers[child.key].discard(stage.key)
            if child.key not in self.open:
                continue
            if error is not None:
                self.settle(child, error)
            elif not self._blockers[child.key]:
                self.offer(child)

    def abandon(self, reason: str) -> None:
        """Fail whatever is still open."""
        while self.open:
            self.settle(next(iter(self.open.values())), reason)

"""Live progress on standard error, with the time left."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from statistics import fmean
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from arena.engine.runners.schedule import WEIGHT
from arena.engine.stages.stage import AnyStage
from arena.notices import duration

QUIET_SECONDS, NOTABLE_SECONDS = 30, 5
_SHOWN = 8


class Progress:
    """A line per finished stage but the brief scorings; on a terminal also the running ones."""

    def __init__(self, stages: Collection[AnyStage], may_grow: Callable[[], bool]) -> None:
        self.slots, self.may_grow = 1, may_grow
        self.total = self.done = 0
        self.left: Counter[str] = Counter()
        self.weights: dict[str, int] = {}
        self.add(stages)
        self.took: dict[str, list[float]] = defaultdict(list)
        self.running: dict[AnyStage, tuple[float, float]] = {}
        self.console = Console(stderr=True, soft_wrap=True)
        self.live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self.drawn = self.spoke = time.monotonic()

    def add(self, stages: Collection[AnyStage]) -> None:
        self.total += len(stages)
        self.left.update(stage.activity for stage in stages)
        self.weights |= {stage.activity: WEIGHT[stage.kind] for stage in stages}

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.live.stop()

    def advanced(self, stage: AnyStage, share: float) -> None:
        now = time.monotonic()
        self.running[stage] = (self.running.get(stage, (now,))[0], share)
        if self.console.is_terminal and now - self.drawn > 0.25:
            self.drawn = now
            self.live.update(Text("\n".join([*self._running(), self._summary()])), refresh=True)
        elif not self.console.is_terminal and now - self.spoke > QUIET_SECONDS:
            self.say(f"{self._summary()}; running {', '.join(self._running())}")

    def settled(self, stage: AnyStage, error: str | None, too_strong: bool = False) -> None:
        self.done += 1
        self.left[stage.activity] -= 1
        if stage not in self.running:  # It fell with a parent, whose failure has been shown.
            return
        seconds = time.monotonic() - self.running.pop(stage)[0]
        if error is None:
            self.took[stage.activity].append(seconds)
            if stage.kind != "score" or seconds >= NOTABLE_SECONDS or self.done == self.total:
                self.say(f"{self._summary()}: {stage.label} ({duration(seconds)})")
        elif too_strong:
            self.say(f"{self._summary()}: {stage.label} diverged, so that setting is too strong")
        else:
            self.say(f"{self._summary()}: {stage.label} FAILED. {error}", "red")

    def retrying(self, stage: AnyStage, reason: str) -> None:
        self.running.pop(stage, None)
        self.say(f"Trying {stage.label} again. {reason}", "yellow")

    def say(self, line: str, style: str = "") -> None:
        self.spoke = time.monotonic()
        self.console.print(Text(line, style))

    def _running(self) -> list[str]:
        return [f"{s.label} {share:.0%}" for s, (_, share) in self.running.items()][:_SHOWN]

    def _summary(self) -> str:
        now = time.monotonic()
        expected = {
            stage.activity: (now - start) / share
            for stage, (start, share) in self.running.items()
            if share > 0.05
        } | {activity: fmean(times[-20:]) for activity, times in self.took.items()}
        if not expected or self.done == self.total:
            return f"[{self.done}/{self.total}]"
        unit = fmean(seconds / self.weights[activity] for activity, seconds in expected.items())
        expected = {activity: unit * weight for activity, weight in self.weights.items()} | expected
        work = sum(count * expected[activity] for activity, count in self.left.items())
        work -= sum(share * expected[s.activity] for s, (_, share) in self.running.items())
        slots = min(self.slots, self.total - self.done)
        roughly = "at least" if self.may_grow() else "about"
        return f"[{self.done}/{self.total}, {roughly} {duration(max(1, work / slots))} left]"

"""What running code gets from the arena: a device, curves, and loops that survive a crash."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import torch

from arena.seeding import random_state, set_random_state
from arena.state import capture, restore


class LoopState(TypedDict):
    steps_done: int
    state: tuple[str, Any]
    curves: dict[str, list[float]]
    random: dict[str, Any]
    precision: str | None


Loops = dict[str, LoopState]
"""How far each of a stage's loops has come."""


class Monitor:
    """It takes a stage's progress and checkpoints. This base class discards both."""

    def progress(self, share: float) -> None:
        """Note how far the running loop has come."""

    def checkpoint_due(self) -> bool:
        return False

    def save(self, checkpoint: Loops) -> None:
        """Keep a checkpoint in place of the last one."""

    def load(self) -> Loops:
        return {}


class Context:
    """Handed to attacks and preparations. `prepared` holds the results of `Attack.needs`."""

    def __init__(
        self,
        device: torch.device | str = "cpu",
        prepared: Mapping[str, Any] | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.prepared = prepared or {}
        self._curves: dict[str, list[float]] = defaultdict(list)
        self._unread: list[tuple[str, torch.Tensor | float]] = []
        self._monitor = monitor or Monitor()
        self._loops = self._monitor.load()
        self.precision = next((loop.get("precision") for loop in self._loops.values()), None)
        """What the stage trains in. Checkpoints keep it, so that another machine goes on alike."""
        self._earlier: Loops = {}
        self._attempt, self._started = "", 0
        self._looping = False

    def log(self, name: str, value: torch.Tensor | float) -> None:
        """Add a point to a curve. One named `objective` that is still falling earns a warning."""
        if isinstance(value, torch.Tensor):  # Reading it now would make the step wait for a GPU.
            self._unread.append((name, value.detach().reshape(()).clone()))
        else:
            self._unread.append((name, float(value)))

    @property
    def curves(self) -> dict[str, list[float]]:
        for name, value in self._unread:
            self._curves[name].append(float(value))
        self._unread.clear()
        return self._curves

    @curves.setter
    def curves(self, curves: dict[str, list[float]]) -> None:
        self._curves, self._unread = curves, []

    def repeat(self, count: int, **state: Any) -> Iterator[int]:
        """Like `range(count)`, but it reports progress and resumes after an interruption.

        `state` names everything the loop changes: modules, optimizers, tensors updated in
        place, and lists or dicts of these. A loop that names nothing starts over. When a doubled
        budget makes `count` larger, the loop goes on from the step at which it ended before.
        """
        if self._looping:  # An inner loop is part of one step of the outer one.
            yield from range(count)
            return
        self._started += 1
        loop, self._looping = f"{self._attempt}{self._started}", True
        try:
            for step in range(self._resume(loop, count, state), count):
                yield step
                self._monitor.progress((step + 1) / count)
                due = bool(state) and self._monitor.checkpoint_due()
                if due or (state and step + 1 == count):
                    self._loops[loop] = LoopState(
                        steps_done=step + 1,
                        state=capture(state),
                        curves={name: list(curve) for name, curve in self.curves.items()},
                        random=random_state(),
                        precision=self.precision,
                    )
                if due:  # Earlier loops will run again, since they may have set other locals.
                    self._monitor.save({loop: self._loops[loop]})
        finally:
            self._looping = False

    def _resume(self, loop: str, count: int, state: dict[str, Any]) -> int:
        saved = self._loops.get(loop)
        # A loop that is no longer than before does not hold the budget, so it starts afresh.
        if saved is None and loop in self._earlier and self._earlier[loop]["steps_done"] < count:
            saved = self._earlier[loop]
        if saved is None:
            return 0
        restore(state, saved["state"], self.device)
        self.curves = defaultdict(list, {name: list(c) for name, c in saved["curves"].items()})
        set_random_state(saved["random"])
        return saved["steps_done"]


def begin_attempt(ctx: Context, name: str, earlier: Loops) -> None:
    """Give one run of an attack its own curves and loops, which go on from the `earlier` ones."""
    ctx.curves, ctx._attempt, ctx._started, ctx._earlier = defaultdict(list), name, 0, earlier


def loops_of(ctx: Context) -> Loops:
    return ctx._loops

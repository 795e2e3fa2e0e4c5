"""Which stage runs next, and what a failure takes with it."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable

from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.stages.stage import AnyStage, lineage

# These rough relative lengths order the stages, and help to guess the time left.
WEIGHT = {"train": 10, "prepare": 10, "attack": 3, "score": 1}
Turn = tuple[int, ...]
_FIRST: Turn = (-1,)


class Outlook:
    """It tells a schedule whose turn each stage is, and what searches have yet to add."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.work = plan, 0
        self._work: dict[MatchGroup, int] = defaultdict(int)
        self._turns: dict[MatchGroup, Turn] = {}
        places: dict[object, int] = {}
        for group, planned in plan.groups.items():
            # A training counts once for the model, and once for each defense that takes part.
            trainings = (s for s in lineage(planned.release) if s.kind == "train")
            cost = self._trainings_ahead(group) + sum(len(stage.plugins) for stage in trainings)
            # A row appears when all its seeds have ended, and one track's table is a start.
            order = group.resolved, group.track, group.defense.version
            self._turns[group] = (cost, *(places.setdefault(one, len(places)) for one in order))
        self.update(plan.groups)

    def update(self, groups: Iterable[MatchGroup]) -> None:
        for group in groups:
            expected = self.plan.groups[group].expected.items()
            work = sum(WEIGHT[stage.kind] * count for stage, count in expected)
            self.work, self._work[group] = self.work + work - self._work[group], work

    def turn(self, stage: AnyStage) -> Turn:
        """Entries that train less go first."""
        return self._turns[self.plan.wanted_by[stage.key]]

    def sequel(self, stage: AnyStage) -> int:
        """Return the length of the trainings that a search will run, one by one, after this."""
        return WEIGHT["train"] * self._trainings_ahead(self.plan.wanted_by[stage.key])

    def _trainings_ahead(self, group: MatchGroup) -> int:
        expected = self.plan.groups[group].expected
        return sum(count for stage, count in expected.items() if stage.kind == "train")


class Schedule:
    """Cheap entries end first, but the longest chain starts before it would hold up the run."""

    def __init__(
        self,
        stages: Iterable[AnyStage],
        on_settled: Callable[[AnyStage, str | None], Iterable[AnyStage]],
        outlook: Outlook,
    ) -> None:
        """`stages` are those still to run, parents first. `on_settled` returns any that follow."""
        self.open: dict[str, AnyStage] = {}
        self.ready: set[str] = set()
        self.on_settled, self.outlook, self.slots = on_settled, outlook, 1
        self.errors: dict[str, str] = {}
        self._children: dict[str, list[AnyStage]] = defaultdict(list)
        self._blockers: dict[str, set[str]] = {}
        self._chains: dict[str, tuple[int, int]] = {}
        """Each stage has the length of the chain that it starts, negated, and its position."""
        self._by_turn: list[tuple[Turn, tuple[int, int], str]] = []
        self._by_chain: list[tuple[tuple[int, int], str]] = []
        self._work = 0
        self._add(list(stages))

    def _add(self, stages: list[AnyStage]) -> None:
        self.open |= {stage.key: stage for stage in stages}
        self._work += sum(WEIGHT[stage.kind] for stage in stages)
        doomed = []
        for position, stage in reversed(list(enumerate(stages, len(self._chains)))):
            children = (self._chains[child.key][0] for child in self._children[stage.key])
            below = min(children, default=-self.outlook.sequel(stage))
            self._chains[stage.key] = (below - WEIGHT[stage.kind], position)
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
        turn, chain = _FIRST if ends else self.outlook.turn(stage), self._chains[stage.key]
        heapq.heappush(self._by_turn, (turn, chain, stage.key))
        heapq.heappush(self._by_chain, (chain, stage.key))
        self.ready.add(stage.key)

    def take(self) -> AnyStage | None:
        if not self.ready:
            return None
        while self._by_turn[0][-1] not in self.ready:
            heapq.heappop(self._by_turn)
        while self._by_chain[0][-1] not in self.ready:
            heapq.heappop(self._by_chain)
        (length, _), longest = self._by_chain[0]
        # The weights are rough, so the chain starts somewhat earlier than they say it must.
        is_due = -length * (2 * self.slots - 1) >= self._work + self.outlook.work
        key = longest if is_due else self._by_turn[0][-1]
        self.ready.remove(key)
        return self.open[key]

    def settle(self, stage: AnyStage, error: str | None) -> None:
        del self.open[stage.key]
        self.ready.discard(stage.key)
        self._work -= WEIGHT[stage.kind]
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

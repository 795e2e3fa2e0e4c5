"""All that a runner needs to know about a tournament."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from arena.data.splits import Splits
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.protocol.schema import ResourcesSection
from arena.engine.runners.progress import Progress
from arena.engine.runners.schedule import Outlook, Schedule
from arena.engine.stages.execution import Request
from arena.engine.stages.stage import AnyStage, Kind
from arena.store.cache import StageCache

# Two shapes only, because Tune reuses a worker only for an identical request.
DEFAULT_GPU: dict[Kind, float] = {"train": 0.5, "prepare": 0.5, "attack": 0.25, "score": 0.25}


@dataclass(frozen=True)
class Job:
    schedule: Schedule
    splits: Mapping[str, Splits]
    """By their fingerprint, which each stage names."""
    results: StageCache
    resources: ResourcesSection
    progress: Progress
    begin: Callable[[], None]
    """Called once the runner's own checks have passed, so a refused run leaves no trace."""
    plugins: Sequence[Any]
    """All that any stage may run, now or once the plan has grown."""
    may_grow: bool

    @classmethod
    def of(
        cls,
        plan: Plan,
        begin: Callable[[], None],
        on_settled: Callable[[AnyStage, list[MatchGroup]], None] = lambda *_: None,
    ) -> Self:
        """`on_settled` hears of each stage that ends, and of the groups then planned anew."""
        progress, outlook = Progress(plan.open, lambda: plan.may_grow), Outlook(plan)

        def settled(stage: AnyStage, error: str | None) -> list[AnyStage]:
            replanned, added = plan.settle(stage, error)
            outlook.update(replanned)
            progress.add(added)
            progress.settled(stage, error, too_strong=bool(error) and plan.was_too_strong(stage))
            on_settled(stage, replanned)
            return added

        return cls(
            schedule=Schedule(plan.open, settled, outlook),
            splits={resolved.splits.fingerprint: resolved.splits for resolved in plan.protocols},
            results=plan.cache,
            resources=plan.resolved.protocol.resources,
            progress=progress,
            begin=begin,
            plugins=plan.plugins,
            may_grow=plan.may_grow,
        )

    def requests(self, has_gpu: bool) -> dict[Kind, Request]:
        """The request of each kind of stage that may still run."""
        kinds = {stage.kind for stage in self.schedule.open.values()}
        every = requests_of(self.resources, has_gpu)
        return {kind: request for kind, request in every.items() if self.may_grow or kind in kinds}


def requests_of(resources: ResourcesSection, has_gpu: bool) -> dict[Kind, Request]:
    requests = {}
    for kind in sorted(DEFAULT_GPU):
        asked = getattr(resources, kind)
        gpu = DEFAULT_GPU[kind] * has_gpu if asked.gpu is None else asked.gpu
        requests[kind] = Request(asked.cpu, gpu, asked.time_limit, resources.checkpoint_seconds)
    return requests

"""All that a runner needs to know about a tournament."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from arena.config.protocol import ResourcesSection
from arena.data.splits import Splits
from arena.runners.progress import Progress
from arena.runners.schedule import Schedule
from arena.stages.execution import Request
from arena.stages.stage import Kind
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

    def requests(self, has_gpu: bool) -> dict[Kind, Request]:
        """The request of each kind of stage that may still run."""
        requests = {}
        kinds = {stage.kind for stage in self.schedule.open.values()}
        for kind in sorted(DEFAULT_GPU if self.may_grow else kinds):
            asked = getattr(self.resources, kind)
            gpu = DEFAULT_GPU[kind] * has_gpu if asked.gpu is None else asked.gpu
            interval = self.resources.checkpoint_seconds
            requests[kind] = Request(asked.cpu, gpu, asked.time_limit, interval)
        return requests

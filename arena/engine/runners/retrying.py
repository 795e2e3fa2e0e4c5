"""Which failures are worth another try, and with what."""

from collections import Counter
from dataclasses import replace

from arena.engine.runners.job import Job
from arena.engine.stages.execution import BrokenGpu, OutOfMemory, Request
from arena.engine.stages.stage import AnyStage, Kind


class Crash(str):
    """The failure of a stage whose process is gone."""


class Retries:
    def __init__(self, job: Job, requests: dict[Kind, Request]) -> None:
        self.job, self.requests = job, requests
        self._failures: Counter[str] = Counter()
        self._ran_out: set[str] = set()

    def request(self, stage: AnyStage) -> Request:
        request = self.requests[stage.kind]
        alone = stage.key in self._ran_out and 0 < request.gpu < 1
        return replace(request, gpu=1.0) if alone else request

    def ended(self, stage: AnyStage, failure: str | None) -> None:
        """Settle the stage, or offer it again to go on from its checkpoint."""
        if not isinstance(failure, Crash | BrokenGpu | OutOfMemory):
            self.job.schedule.settle(stage, failure)
            return
        self._failures[stage.key] += 1
        tries, memory = self._failures[stage.key], isinstance(failure, OutOfMemory)
        if tries > self.job.resources.retries or (memory and stage.key in self._ran_out):
            self.job.progress.advanced(stage, 0.0)
            self.job.schedule.settle(stage, f"{failure} (tries: {tries})")
            return
        if memory:
            self._ran_out.add(stage.key)
        self.job.progress.retrying(stage, failure)
        self.job.schedule.offer(stage)

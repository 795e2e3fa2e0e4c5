"""Running the stages one by one in this process."""

import functools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from arena.engine.runners.allotment import device_name
from arena.engine.runners.batches import check_batches
from arena.engine.runners.job import Job
from arena.engine.runners.retrying import Retries
from arena.engine.stages.execution import BrokenGpu, execute
from arena.engine.stages.stage import AnyStage
from arena.errors import require


class TimeLimit(BaseException):
    """It is not an Exception, so that a plugin's own handlers let it through."""


@contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return

    def ring(*_: object) -> None:
        raise TimeLimit

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def run_serially(job: Job) -> None:
    has_gpu = torch.cuda.is_available()
    requests = job.requests(has_gpu)
    can_ring = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    for kind, request in requests.items():
        require(has_gpu or not request.gpu, f"resources.{kind} asks for a GPU, and there is none")
        require(can_ring or not request.time_limit, "Here, time limits need the Ray runner")
    check_batches(job, requests)
    job.begin()
    if job.schedule.open:
        job.progress.say(f"Running on {device_name(requests.values())}")
    retries = Retries(job, requests)
    while stage := job.schedule.take():
        request = retries.request(stage)
        report = functools.partial(job.progress.advanced, stage)
        report(0.0)
        try:
            with _alarm(request.time_limit):
                error = execute(stage, job.splits[stage.data], job.results, request, report)
        except TimeLimit:
            error = request.over_time()
        if isinstance(error, BrokenGpu):
            _give_up(job, stage, error)
            return
        retries.ended(stage, error)


def _give_up(job: Job, stage: AnyStage, error: str) -> None:
    """Every later stage would fail here with this one's error, and be blamed for it."""
    job.schedule.settle(stage, str(error))
    reason = (
        f"Not run, since “{stage.label}” left this process without a working GPU. Run again: "
        "without --serial, only that stage can fail"
    )
    if job.schedule.open:
        job.progress.say(f"The other stages: {reason}", "red")
    job.schedule.abandon(reason)

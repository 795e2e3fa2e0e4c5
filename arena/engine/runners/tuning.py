"""Running every stage as a trial of one Tuner, with no barrier between phases."""

import logging
import time
import warnings
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from arena.engine.runners import allotment
from arena.engine.runners.batches import check_batches
from arena.engine.runners.job import Job
from arena.engine.runners.payload import failure_in, pack_payload, pickled, run_trial
from arena.engine.runners.preflight import check_nodes, unmet, worker_nodes
from arena.engine.runners.ray_session import Session, environment
from arena.engine.runners.retrying import Crash, Retries
from arena.engine.stages.execution import Request
from arena.engine.stages.stage import AnyStage, Kind
from arena.errors import InputError

STRANDED_SECONDS = 30
CRASHED = Crash("Its worker crashed, ran out of memory or lost its node")


class _Halt(Exception):
    """Ends `fit` early."""


class _Dispatcher:
    """The driver's side of the trials. Tune sees it through the two adapters below."""

    def __init__(self, job: Job, requests: dict[Kind, Request]) -> None:
        self.job, self.requests = job, requests
        self.shipped = set(job.schedule.open)
        self.trials: dict[str, AnyStage] = {}
        self.started: dict[str, float] = {}
        self.outcomes: dict[str, str | None] = {}
        self.retries = Retries(job, requests)
        self.ended: list[str] = []
        self.last_sign_of_life = time.monotonic()

    def suggest(self, trial_id: str) -> Any:
        self.settle_ended()
        schedule, slots = self.job.schedule, self.job.resources.slots
        if not schedule.open:
            return Searcher.FINISHED
        if (slots and len(self.trials) >= slots) or (stage := schedule.take()) is None:
            return None
        self.trials[trial_id] = stage
        added = None if stage.key in self.shipped else pickled({stage.key: stage})
        return {"stage": stage.key, "request": asdict(self.retries.request(stage)), "added": added}

    def heard(self, trial_id: str, result: dict[str, Any]) -> None:
        self.started.setdefault(trial_id, time.monotonic())
        if "failure" in result:
            self.outcomes[trial_id] = failure_in(result)
        self.job.progress.advanced(self.trials[trial_id], result.get("share", 1.0))

    def settle_ended(self) -> None:
        # Not done in Tune's completion hook, which would take a store error for the trial's own.
        while self.ended:
            trial_id = self.ended.pop(0)
            self.started.pop(trial_id, None)
            self.last_sign_of_life = time.monotonic()
            if stage := self.trials.pop(trial_id, None):
                self.retries.ended(stage, self.outcomes.pop(trial_id, CRASHED))

    def watch(self, trials: list[Any]) -> None:
        self.settle_ended()
        now = time.monotonic()
        for trial_id, start in self.started.items():
            request = self.requests[self.trials[trial_id].kind]
            if (
                request.time_limit
                and now - start > request.time_limit
                and trial_id not in self.outcomes
            ):
                # Tune's own stop conditions wait for a report, which a hung stage never makes.
                self.outcomes[trial_id] = request.over_time()
                ray.kill(
                    next(t for t in trials if t.trial_id == trial_id).temporary_state.ray_actor
                )
        if not self.started and now - self.last_sign_of_life > STRANDED_SECONDS:
            self.last_sign_of_life = now
            problem = unmet({s.kind: self.retries.request(s) for s in self.trials.values()})
            if problem and not self.job.resources.autoscaling:
                self.job.schedule.abandon(f"The cluster has shrunk: {problem}")
                self.job.progress.say(f"The cluster has shrunk: {problem}", "red")
                raise _Halt
            self.job.progress.say("Waiting for the cluster to offer a worker")


class _Searcher(Searcher):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def suggest(self, trial_id: str) -> Any:
        return self.dispatcher.suggest(trial_id)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.dispatcher.heard(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.dispatcher.ended.append(trial_id)

    def save(self, checkpoint_path: str) -> None:
        """Nothing to save: a rerun resumes from the store."""

    def __getstate__(self) -> dict[str, Any]:
        # Tuner pickles its configuration for `Tuner.restore`, which we never call.
        return {}


class _Watchdog(tune.Callback):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        self.dispatcher = dispatcher

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.dispatcher.watch(trials)

    def __getstate__(self) -> dict[str, Any]:
        return {}


def run_with_tune(job: Job, session: Session) -> None:
    sizes = [(node["Resources"]["CPU"], node["Resources"].get("GPU", 0)) for node in worker_nodes()]
    cpus, gpus = sum(cpu for cpu, _ in sizes), sum(gpu for _, gpu in sizes)
    requests = job.requests(has_gpu=gpus > 0)
    if (problem := unmet(requests)) and (session.is_private or not job.resources.autoscaling):
        raise InputError(problem)
    if session.is_private:
        check_batches(job, requests)
    else:
        check_nodes(job.results.volume)
    slots = max(1, sum(allotment.slots(*size, requests.values()) for size in sizes))
    job.progress.slots = job.schedule.slots = slots = min(slots, job.resources.slots or slots)

    def resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        request = Request(**config["request"])
        return tune.PlacementGroupFactory([{"CPU": request.cpu, "GPU": request.gpu}])

    dispatcher = _Dispatcher(job, requests)
    trainable = tune.with_parameters(run_trial, payload=pack_payload(job))
    job.begin()
    cluster = f"a cluster that has {cpus:g} CPU and {gpus:g} GPU"
    where = allotment.device_name(requests.values()) if session.is_private else cluster
    job.progress.say(f"Running on {where}")
    # Tune queues one trial at a time for a custom searcher, which would keep a cluster small.
    queued = max(slots, 16) if job.resources.autoscaling else slots
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with (
        environment({"TUNE_MAX_PENDING_TRIALS_PG": str(queued)}),
        warnings.catch_warnings(action="ignore"),
        suppress(_Halt),
    ):
        tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(dispatcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=str(session.scratch / "tune"),
                verbose=0,
                callbacks=[_Watchdog(dispatcher)],
            ),
        ).fit()
    job.schedule.abandon("Ray Tune stopped before this stage had run")

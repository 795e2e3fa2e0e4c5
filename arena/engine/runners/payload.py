"""What the driver hands to Ray's workers, and what a worker does with it.

The images are arrays in Ray's object store, so each node fetches them once and its workers
share that memory. Only those that are attacked are written to the store.
"""

import dataclasses
import io
import pickle
import time
import uuid
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ray import cloudpickle, tune

from arena.api.images import Images
from arena.data.splits import Splits
from arena.engine.runners.installation import installation
from arena.engine.runners.job import Job
from arena.engine.stages.execution import BrokenGpu, OutOfMemory, Request, execute
from arena.engine.stages.stage import AnyStage
from arena.errors import InputError, explain
from arena.plugins.description import Described
from arena.plugins.identity import described_in, shipped_sources
from arena.plugins.importing import provide
from arena.plugins.sources import Source
from arena.store.cache import StageCache
from arena.store.volume import Volume

REPORT_SECONDS = 2.0
_Opened = tuple[dict[str, Described], dict[str, AnyStage], dict[str, Splits], StageCache]
_opened: dict[str, _Opened] = {}


@dataclass(frozen=True)
class WorkerPayload:
    id: str
    installation: str
    sources: dict[str, Source]
    models: np.ndarray
    """The models that came trained travel once, and each pickled stage only names them."""
    stages: np.ndarray
    """Pickled, since they can be read only once the plugins' sources are in place."""
    data: dict[str, tuple[Splits, dict[str, list[np.ndarray]]]]
    """By fingerprint: the splits without their images, and each role's arrays."""
    store: str


class _Naming(cloudpickle.CloudPickler):
    def persistent_id(self, value: object) -> str | None:
        return value.digest if isinstance(value, Described) else None


def _unpickled(content: Any, models: dict[str, Described]) -> dict[str, AnyStage]:
    class Finding(pickle.Unpickler):
        def persistent_load(self, name: str) -> Described:
            return models[name]

    stages: dict[str, AnyStage] = Finding(io.BytesIO(content)).load()
    return stages


def pickled(value: object, pickler: Any = _Naming) -> bytes:
    try:
        pickler(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()
    except Exception as error:
        message = f"A plugin cannot be sent to Ray's workers ({error}); fix it or run serially"
        raise InputError(message) from error


def pack_payload(job: Job) -> WorkerPayload:
    """It holds the stages known now. Those that the plan adds travel with their trials."""
    models = {one.digest: one for plugin in job.plugins for one in described_in(plugin)}
    return WorkerPayload(
        id=uuid.uuid4().hex,
        installation=installation(),
        sources=shipped_sources(job.plugins),
        models=np.frombuffer(pickled(models, cloudpickle.CloudPickler), np.uint8),
        stages=np.frombuffer(pickled(job.schedule.open), np.uint8),
        data={name: _as_arrays(splits) for name, splits in job.splits.items()},
        store=job.results.volume.portable_location,
    )


def _as_arrays(splits: Splits) -> tuple[Splits, dict[str, list[np.ndarray]]]:
    return dataclasses.replace(splits, roles={}), {
        role: [t.contiguous().numpy() for t in vars(images).values() if t is not None]
        for role, images in splits.roles.items()
    }


def _from_arrays(splits: Splits, arrays: dict[str, list[np.ndarray]]) -> Splits:
    with warnings.catch_warnings(action="ignore"):  # The arrays are read-only, as is our use.
        roles = {role: Images(*map(torch.from_numpy, own)) for role, own in arrays.items()}
    return dataclasses.replace(splits, roles=roles)


def _open(payload: WorkerPayload) -> _Opened:
    if payload.id not in _opened:
        _opened.clear()
        provide(payload.sources)
        models = cloudpickle.loads(payload.models.data)
        _opened[payload.id] = (
            models,
            _unpickled(payload.stages.data, models),
            {name: _from_arrays(*packed) for name, packed in payload.data.items()},
            StageCache(Volume(payload.store)),
        )
    return _opened[payload.id]


def run_trial(config: dict[str, Any], payload: WorkerPayload) -> dict[str, Any]:
    """A failure is returned as data, so that an errored trial without one means a crash."""
    if installation() != payload.installation:  # A node that joined after the first checks.
        return {"failure": f"A worker has arena {installation()}, not {payload.installation}"}
    try:
        models, stages, splits, results = _open(payload)
        stage = (_unpickled(config["added"], models) if config["added"] else stages)[
            config["stage"]
        ]
    except Exception as error:
        return {"failure": f"A worker cannot load the plugins: {explain(error)}"}
    last = -REPORT_SECONDS

    def report(share: float) -> None:
        nonlocal last
        if time.monotonic() - last >= REPORT_SECONDS:
            last = time.monotonic()
            tune.report({"share": share})

    report(0.0)
    failure = execute(stage, splits[stage.data], results, Request(**config["request"]), report)
    outcome = {"failure": str(failure or ""), "type": type(failure).__name__}
    if isinstance(failure, BrokenGpu):
        tune.report(outcome)
        raise RuntimeError(failure)  # Tune ends the worker of a trial that raises.
    return outcome


def failure_in(outcome: dict[str, Any]) -> str | None:
    """What `execute` returned on the worker."""
    types: dict[str | None, type[str]] = {one.__name__: one for one in (BrokenGpu, OutOfMemory)}
    return types.get(outcome.get("type"), str)(outcome["failure"]) or None

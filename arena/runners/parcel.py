"""What the driver hands to Ray's workers, and what a worker does with it.

The images are arrays in Ray's object store, so each node fetches them once and its workers
share that memory. They are never written to the store.
"""

import dataclasses
import time
import uuid
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ray import cloudpickle, tune

from arena.contracts.images import Images
from arena.data.splits import Splits
from arena.errors import InputError, explain
from arena.plugins.identity import shipped_sources
from arena.plugins.importing import provide
from arena.plugins.sources import Source
from arena.runners.installation import installation
from arena.runners.job import Job
from arena.stages.execution import Request, execute
from arena.stages.stage import AnyStage, Kind
from arena.store.cache import StageCache
from arena.store.volume import Volume

REPORT_SECONDS = 2.0
_opened: dict[str, tuple[dict[str, AnyStage], Splits, StageCache]] = {}


@dataclass(frozen=True)
class Parcel:
    id: str
    installation: str
    sources: dict[str, Source]
    stages: np.ndarray
    """Pickled, since they can be read only once the plugins' sources are in place."""
    arrays: dict[str, list[np.ndarray]]
    splits: Splits
    """Without its images."""
    store: str
    requests: dict[Kind, Request]


def pickled(stages: dict[str, AnyStage]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(stages))
    except Exception as error:
        message = f"A plugin cannot be sent to Ray's workers ({error}); fix it or run serially"
        raise InputError(message) from error


def pack_parcel(job: Job, requests: dict[Kind, Request]) -> Parcel:
    """It holds the stages known now. Those that the plan adds travel with their trials."""
    return Parcel(
        id=uuid.uuid4().hex,
        installation=installation(),
        sources=shipped_sources(job.plugins),
        stages=np.frombuffer(pickled(job.schedule.open), np.uint8),
        arrays={
            role: [t.contiguous().numpy() for t in vars(images).values() if t is not None]
            for role, images in job.splits.roles.items()
        },
        splits=dataclasses.replace(job.splits, roles={}),
        store=job.results.volume.portable_location,
        requests=requests,
    )


def _open(parcel: Parcel) -> tuple[dict[str, AnyStage], Splits, StageCache]:
    if parcel.id not in _opened:
        _opened.clear()
        provide(parcel.sources)
        with warnings.catch_warnings(action="ignore"):  # The arrays are read-only, as is our use.
            roles = {r: Images(*map(torch.from_numpy, a)) for r, a in parcel.arrays.items()}
        _opened[parcel.id] = (
            cloudpickle.loads(parcel.stages.data),
            dataclasses.replace(parcel.splits, roles=roles),
            StageCache(Volume(parcel.store)),
        )
    return _opened[parcel.id]


def run_trial(config: dict[str, Any], parcel: Parcel) -> dict[str, Any]:
    """A failure is returned as data, so that an errored trial always means a crash."""
    if installation() != parcel.installation:  # A node that joined after the first checks.
        return {"failure": f"A worker has arena {installation()}, not {parcel.installation}"}
    try:
        stages, splits, results = _open(parcel)
        stage = (cloudpickle.loads(config["added"]) if config["added"] else stages)[config["stage"]]
    except Exception as error:
        return {"failure": f"A worker cannot load the plugins: {explain(error)}"}
    last = -REPORT_SECONDS

    def report(share: float) -> None:
        nonlocal last
        if time.monotonic() - last >= REPORT_SECONDS:
            last = time.monotonic()
            tune.report({"share": share})

    report(0.0)
    return {"failure": execute(stage, splits, results, parcel.requests[stage.kind], report) or ""}

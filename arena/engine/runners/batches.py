"""Refusing a training batch that cannot fit this machine, before the system ends the run."""

import math
from collections.abc import Mapping
from contextlib import suppress

import psutil
import torch
from rich.filesize import decimal

from arena.api.defense import training_parts
from arena.data.splits import Splits
from arena.engine.runners import allotment
from arena.engine.runners.job import Job
from arena.engine.stages.execution import Request
from arena.engine.stages.stage import Kind
from arena.engine.stages.training import Train
from arena.errors import require
from arena.training.devices import bytes_per_image
from arena.training.precision import autocast, resolve_precision, shield_defenses

# Measuring builds the model, which is not worth the time for everyday batches.
MEASURED_FROM = 1024


def check_batches(job: Job, requests: Mapping[Kind, Request]) -> None:
    """Only training on the CPU is checked. A GPU raises an error of its own, and at once."""
    room = allotment.memory() + psutil.swap_memory().total
    for stage in job.schedule.open.values():
        if not isinstance(stage, Train) or requests[stage.kind].gpu:
            continue
        splits, asked = job.splits[stage.data], stage.recipe.batch_size
        if (batch := _batch(stage, splits)) >= MEASURED_FROM:
            each = _bytes_per_image(stage, splits)
            require(
                batch * each <= room,
                f"training.batch_size = {asked}: a batch of {batch:,} images needs over "
                f"{decimal(batch * each)}. With {decimal(room)} of memory, the limit is below "
                f"{room // each + 1:,}",
            )


def batch_bytes(stage: Train, splits: Splits) -> int:
    return _batch(stage, splits) * _bytes_per_image(stage, splits)


def _batch(stage: Train, splits: Splits) -> int:
    return min(stage.recipe.batch_size, math.ceil(len(splits[stage.role]) / stage.phase.clients))


def _bytes_per_image(stage: Train, splits: Splits) -> int:
    """It is a lower bound, so that nothing is refused that would fit."""
    with suppress(Exception):  # The stage itself reports a plugin's fault, and fails alone.
        data, classes = splits[stage.role], splits.classes(stage.role)
        defenses = training_parts(stage.phase.defense)
        model, hooks = stage.blueprint.build(defenses, data, classes, cpu := torch.device("cpu"))
        shield_defenses(model, hooks.layers, cpu)
        with autocast(resolve_precision(stage.recipe.precision, cpu), cpu):
            return bytes_per_image(lambda count: model(data[:count].floats()))
    return 1

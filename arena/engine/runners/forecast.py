"""What a run will fetch, and the time, memory and disk that it needs on this machine."""

from collections.abc import Iterator, Mapping
from functools import cache

import psutil
import torch
from rich.filesize import decimal

from arena.data.splits import Splits
from arena.dry_run import DryRun
from arena.engine.planning.planner import Plan
from arena.engine.planning.rehearsal import Cost, Rehearsal, expected_stages
from arena.engine.runners import allotment
from arena.engine.runners.batches import batch_bytes
from arena.engine.runners.job import requests_of
from arena.engine.stages.execution import Request
from arena.engine.stages.stage import AnyStage, Kind
from arena.engine.stages.training import Train
from arena.notices import duration, examples

# Ray's own processes take about this long to start, with a worker, and this much memory.
RAY_SECONDS, RAY_BYTES = 15, 450 * 10**6


def forecast(plan: Plan, dry: DryRun, serial: bool) -> Iterator[str]:
    """Give the lines that a dry run prints."""
    fetched = [f"{name} ({decimal(size)})" for name, size in dry.downloads.items()]
    yield f"Download: {', '.join(fetched) or 'nothing'}"
    if not plan.open:
        return
    resources, gpus = plan.resolved.protocol.resources, allotment.gpus()
    requests = requests_of(resources, gpus > 0)
    driver = psutil.Process().memory_info().rss
    counts, costs = _costs(plan, requests)
    slots = 1 if serial else max(1, allotment.slots(allotment.cores(), gpus, requests.values()))
    slots = min(slots, resources.slots or slots, len(counts))
    seconds = _seconds({s: counts[s] * cost.seconds for s, cost in costs.items()}, slots)
    untimed = [stage.label for stage in counts if stage not in costs]
    yield (
        f"Time:     {'over' if untimed else 'about'} "
        f"{duration(max(1, seconds + RAY_SECONDS * (not serial)))} on "
        f"{allotment.device_name(requests.values())}, with {slots} at a time"
        + "; results may call for more"
        * plan.may_grow
    )
    if untimed:
        yield f"          These failed or took too long on a few images: {examples(untimed, 3)}"
    yield f"Memory:   {_memory(plan, costs, driver, slots, serial)}"
    stored = sum(counts[stage] * cost.disk_bytes for stage, cost in costs.items())
    files = sum(dry.downloads.values()) + sum(dry.unpacked.values())
    yield f"Disk:     about {decimal(int(stored) + files)}"


def _costs(
    plan: Plan, requests: Mapping[Kind, Request]
) -> tuple[dict[AnyStage, int], dict[AnyStage, Cost]]:
    """How many stages like each are expected, and the cost of those that could be timed."""
    counts: dict[AnyStage, int] = {}
    costs: dict[AnyStage, Cost] = {}
    for resolved in plan.protocols:
        groups = [group for group in plan.groups if group.resolved is resolved]
        own = {s: count for s, count in expected_stages(plan, groups).items() if s not in counts}
        rehearsal = Rehearsal(groups, requests)
        costs |= {stage: cost for stage in own if (cost := rehearsal.cost(stage))}
        counts |= own
    return counts, costs


def _seconds(seconds: Mapping[AnyStage, float], slots: int) -> float:
    """A run takes no less than its longest chain of stages, however many run at once."""

    @cache
    def chain(stage: AnyStage) -> float:
        return seconds.get(stage, 0.0) + max(map(chain, stage.parents), default=0.0)

    return max([sum(seconds.values()) / slots, *map(chain, seconds)])


def _memory(
    plan: Plan, costs: Mapping[AnyStage, Cost], driver: int, slots: int, serial: bool
) -> str:
    """`driver` is what this process holds with the images read. Ray's workers share the images."""
    splits: dict[str, Splits] = {one.splits.fingerprint: one.splits for one in plan.protocols}
    roles = [pair for one in splits.values() for pair in one.roles.items()]
    data = sum(images.pixels.nbytes for _, images in roles)
    # A rehearsal holds neither a whole training batch nor all the attacker's images, as floats.
    trainings = {stage.activity: stage for stage in costs if isinstance(stage, Train)}
    working = max(
        [4 * images.pixels.numel() for role, images in roles if role in ("auxiliary", "public")]
        + [batch_bytes(stage, splits[stage.data]) for stage in trainings.values()]
    )
    on_gpu = torch.cuda.is_initialized()
    added = max((cost.memory for cost in costs.values()), default=0)
    one = driver + added + working * (not on_gpu)
    total = one if serial else RAY_BYTES + driver + data + slots * (one - data)
    text = f"about {decimal(total)} of this machine's {decimal(allotment.memory())}"
    if on_gpu:
        each = torch.cuda.max_memory_allocated() + data + working
        text += f", and {decimal(each)} of a GPU's for each stage"
    return text

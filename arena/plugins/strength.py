"""This check finds a declared strength that does nothing, which a search would tune in vain."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from arena.api.defense import Sum, parts
from arena.engine.planning.planner import Plan
from arena.engine.stages.execution import Request, execute
from arena.engine.stages.graph import Graph
from arena.engine.stages.stage import StageInputs, lineage
from arena.errors import InputError
from arena.plugins import registry
from arena.plugins.ranges import declared
from arena.store.cache import StageCache


def idle_strengths(plan: Plan) -> Iterator[str]:
    """Say which `tunable` fields of the plan's last defense change nothing between their ends."""
    group, cache = list(plan.groups)[-1], plan.cache
    members: list[Any] = list(parts(group.defense.plugin))

    def outcome(index: int, **values: float) -> list[Tensor] | None:
        changed = Sum([*members[:index], replace(members[index], **values), *members[index + 1 :]])
        return _outcome(Graph(group.resolved, replace(group.defense, plugin=changed), 0), cache)

    for index, part in enumerate(members):
        for key, (weakest, strongest) in declared(type(part)).items():
            name, own = f"{registry.name_of(type(part))}.tunable", outcome(index)
            try:
                # The defense as it was given has been played already, so one end usually tells.
                ends = (outcome(index, **{key: value}) for value in (strongest, weakest))
                if all(_are_equal(own, end) for end in ends):
                    yield (
                        f"{name}: {key} does nothing. At {weakest:g} and at {strongest:g}, a short "
                        f"training gives the same model and messages. Use self.{key} in a hook, "
                        "and see that no threshold keeps it from acting"
                    )
            except InputError as error:
                yield f"{name} has an end of {key} that is refused: {error}"


def _outcome(graph: Graph, cache: StageCache) -> list[Tensor] | None:
    """Return what is sent and the trained weights, or None if the setting is too strong to run."""
    release, splits = graph.release(), graph.resolved.splits
    for stage in reversed(list(lineage(release))):
        if not cache.is_intact(stage.key) and execute(stage, splits, cache, Request()):
            return None
    inputs = StageInputs(splits, cache)
    weights = inputs.tensors(release.train)["final"]["weights"]
    return [inputs.tensors(release)["activations"], *weights.values()]


def _are_equal(one: list[Tensor] | None, other: list[Tensor] | None) -> bool:
    if one is None or other is None or len(one) != len(other):
        return False
    return all(map(torch.equal, one, other))

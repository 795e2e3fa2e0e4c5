"""What stages will cost, from running their own code on a few images, in memory.

Each kind of stage runs twice, the first time on half as many images. The operations that grew in
between are scaled to the real number of images, and the others count as they were timed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from arena.engine.planning.metering import Meter, TooLong
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.stages.execution import Request, execute
from arena.engine.stages.graph import ResolvedProtocol
from arena.engine.stages.release import Sending
from arena.engine.stages.stage import AnyStage, Kind, lineage
from arena.engine.stages.training import Train
from arena.store.cache import StageCache
from arena.store.volume import Volume
from arena.tracks.classes.attack_stages import Viewing
from arena.tracks.servers import ServerAttack
from arena.training.deployment import batch_size

FEWEST_IMAGES, MOST_PER_CLASS = 8, 10


@dataclass(frozen=True)
class Cost:
    seconds: float
    disk_bytes: float
    memory: int
    """The most that the rehearsal added to the process."""


def expected_stages(plan: Plan, groups: Sequence[MatchGroup]) -> dict[AnyStage, int]:
    """The stages that have yet to run, each with how many like it are expected."""
    counts: dict[str, tuple[AnyStage, int]] = {}
    for planned in (plan.groups[group] for group in groups):
        ends = [s for match in planned.planned_matches for s in (match.stage, *match.tried)]
        alone = filter(None, [planned.client_alone])
        for stage in lineage(planned.release, *ends, *planned.tuning_trials, *alone):
            counts.setdefault(stage.key, (stage, 1))
        counts |= {stage.key: (stage, count) for stage, count in planned.expected.items()}
    return {stage: count for key, (stage, count) in counts.items() if key not in plan.errors}


class _InMemory(Volume):
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def read(self, name: str) -> bytes | None:
        return self.files.get(name)

    def write(self, name: str, content: bytes) -> None:
        self.files[name] = content

    def remove(self, name: str) -> None:
        self.files.pop(name, None)


class _Sample:
    """A board's groups on about `count` images of each role."""

    def __init__(self, groups: Sequence[MatchGroup], count: int, halved: bool) -> None:
        self.resolved, self.volume = _shrunk(groups[0].resolved, count, halved), _InMemory()
        own = [replace(group, resolved=self.resolved) for group in groups]
        self.plan, self.halved = Plan(own, StageCache(self.volume)), halved
        self.stages = list(expected_stages(self.plan, own))
        self._meters: dict[str, Meter | None] = {}

    def run(self, stage: AnyStage, requests: Mapping[Kind, Request]) -> Meter | None:
        """Run its parents and then itself, once. It returns None if that fails or takes long."""
        if stage.key not in self._meters:
            self._meters[stage.key] = None
            if all(self.run(parent, requests) for parent in stage.parents):
                meter = Meter(0) if self.halved else Meter()
                splits, request = self.resolved.splits, requests[stage.kind]
                with suppress(TooLong), meter.running():
                    if execute(stage, splits, self.plan.cache, request) is None:
                        self._meters[stage.key] = meter
        return self._meters[stage.key]

    def stored_bytes(self, stage: AnyStage) -> int:
        return sum(len(content) for name, content in self.volume.files.items() if stage.key in name)


class Rehearsal:
    """It estimates the stages of one board."""

    def __init__(self, groups: Sequence[MatchGroup], requests: Mapping[Kind, Request]) -> None:
        self.resolved, self.requests = groups[0].resolved, requests
        groups = [group for group in groups if group.seed == groups[0].seed]
        pixels = self.resolved.splits["private"].pixels
        count = 1024 if requests["attack"].gpu else max(32, min(64, 2 * batch_size(pixels)))
        self.half, self.whole = _Sample(groups, count, True), _Sample(groups, count, False)

    def cost(self, stage: AnyStage) -> Cost | None:
        """Each attack is timed against one defense, and each defense against one attack.

        What that defense added to that attack is taken to be what it adds to any.
        """
        own = self._measured(self._like(stage), stage)
        other = next((s for s in self.whole.stages if _defended(s) == _defended(stage)), None)
        if own is None or other is None or isinstance(stage, Train):
            return own
        behind, plain = self._measured(other, stage), self._measured(self._like(other), stage)
        if behind is None or plain is None:
            return None
        added = max(0.0, behind.seconds - plain.seconds)
        return replace(own, seconds=own.seconds + added, memory=max(own.memory, behind.memory))

    def _like(self, stage: AnyStage) -> AnyStage | None:
        """A stage that a result called for may have no twin, and then any of its class serves."""
        named = [other for other in self.whole.stages if other.name == stage.name]
        return min(named, key=lambda other: other.activity != stage.activity, default=None)

    def _measured(self, small: AnyStage | None, real: AnyStage) -> Cost | None:
        if small is None:
            return None
        smaller = self.half.stages[self.whole.stages.index(small)]
        halved = self.half.run(smaller, self.requests)  # It goes first, and so warms up.
        if not halved or not (meter := self.whole.run(small, self.requests)):
            return None
        few, fewer = _images(small, self.whole.resolved), _images(smaller, self.half.resolved)
        many, stored = _images(real, self.resolved), self.whole.stored_bytes(small)
        seconds = sum(
            took * (many / few if meter.grows(operation, halved) else 1)
            for operation, took in meter.seconds.items()
        )
        grown = 0 if isinstance(small, Train) else max(0, stored - self.half.stored_bytes(smaller))
        return Cost(seconds, stored + grown * (many - few) / max(1, few - fewer), meter.memory)


def _defended(stage: AnyStage) -> tuple[str, set[type]]:
    """Its name, and the kinds of defense that it runs or looks through."""
    near = (stage, *stage.parents)
    return stage.name, {type(part) for one in near for part in getattr(one, "parts", ())}


def _images(stage: AnyStage, resolved: ResolvedProtocol) -> float:
    """The number of images with which the stage's work grows."""
    train = stage.release.train if isinstance(stage, ServerAttack) else stage
    if isinstance(train, Train):
        return len(resolved.splits[train.role]) * train.recipe.participation
    if viewing := next((one for one in lineage(stage) if isinstance(one, Viewing)), None):
        return viewing.attacked_classes * viewing.images_per_class
    role = next((one.role for one in lineage(stage) if isinstance(one, Sending)), "private")
    return min(resolved.protocol.activations.images, len(resolved.splits[role]))


def _shrunk(resolved: ResolvedProtocol, count: int, halved: bool) -> ResolvedProtocol:
    def fewer(real: int, most: int, least: int = FEWEST_IMAGES) -> int:
        return max(min(real, least), min(real, most) // (1 + halved))

    splits, protocol = resolved.splits, resolved.protocol.model_copy(deep=True)
    training, classes = protocol.training, protocol.classes
    training.clients, training.participation = min(2, training.clients), 1.0
    training.class_share = None
    protocol.activations.images = fewer(protocol.activations.images, count // 4, 2)
    classes.images_per_class = min(classes.images_per_class, MOST_PER_CLASS)
    attacked = max(2, count // 2 // classes.images_per_class)
    classes.attacked = fewer(classes.attacked or splits.classes(), attacked, 1)
    roles = {
        role: images[: fewer(len(images), count // 4 if role.endswith("test") else count)]
        for role, images in splits.roles.items()
    }
    return replace(resolved, protocol=protocol, splits=replace(splits, roles=roles))

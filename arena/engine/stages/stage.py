"""A stage: one cached unit of work, named by a hash of everything that decides its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

from arena.api.attack import Attack, Preparation
from arena.api.context import Context
from arena.api.defense import Defense
from arena.api.images import Images
from arena.api.score import Score
from arena.data.splits import Splits
from arena.errors import StageError
from arena.hashing import digest
from arena.plugins.identity import identify
from arena.store.cache import StageCache, StageResult
from arena.store.codec import unpack

# Raise this when the engine, the toolkit or a built-in model changes results. It starts new boards.
RESULT_VERSION = 2

Kind = Literal["train", "prepare", "attack", "score"]
V_co = TypeVar("V_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)
V = TypeVar("V")
T = TypeVar("T")


@dataclass(frozen=True)
class NoValues:
    pass


@dataclass(frozen=True, kw_only=True)
class MatchScores:
    """The values of the stage that ends a match."""

    scores: dict[str, Any]
    samples: list[float] = field(default_factory=list)
    """The ranking score on each of some groups of images, which are the same for every entry."""
    flags: list[str] = field(default_factory=list)
    objection: str | None = None
    """Why these scores cannot be trusted. The entry is then not ranked."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(Generic[V_co, T_co]):
    """It leaves values, a dataclass of JSON that planners read, and a tree of tensors."""

    name: ClassVar[str]
    """Stands for the class in keys and random streams, so it never changes."""
    kind: ClassVar[Kind]
    """Which resource request applies."""
    values_type: ClassVar[type] = NoValues
    label: str
    seed: int
    data: str
    """The fingerprint of the splits."""

    @property
    def parents(self) -> Sequence["AnyStage"]:
        return self._held(Stage)

    @property
    def plugins(self) -> Sequence[Any]:
        """The plugin instances that run in this stage."""
        return self._held(Attack | Defense | Preparation | Score)

    def _held(self, kind: Any) -> list[Any]:
        """The objects of this kind that its fields hold, alone or in a list or mapping."""
        held: list[Any] = []
        for value in (getattr(self, one.name) for one in fields(self)):
            items = value.values() if isinstance(value, Mapping) else value
            held += items if isinstance(value, Mapping | list | tuple) else [value]
        return [item for item in held if isinstance(item, kind)]

    @property
    def activity(self) -> str:
        """Stages with the same activity are expected to take about as long."""
        return self.name

    def settings(self) -> Any:
        """JSON for whatever decides the result, besides the data, seed, plugins and parents."""
        return None

    @cached_property
    def key(self) -> str:
        return digest(
            RESULT_VERSION,
            self.name,
            self.data,
            self.seed,
            self.settings(),
            [identify(plugin) for plugin in self.plugins],
            [parent.key for parent in self.parents],
        )

    def stored_values(self, cache: StageCache) -> V_co | None:
        stage_result = cache.stage_result(self.key)
        return None if stage_result is None else self.values_type(**stage_result.values)

    def run(self, inputs: "StageInputs") -> tuple[V_co, T_co]:
        raise NotImplementedError


AnyStage = Stage[Any, Any]


def lineage(*stages: AnyStage) -> Iterator[AnyStage]:
    """These stages and all that they descend from, each once and the nearest first."""
    queue, seen = list(stages), set()
    for stage in queue:
        if stage.key not in seen:
            seen.add(stage.key)
            queue.extend(stage.parents)
            yield stage


@dataclass(frozen=True)
class StageInputs:
    """What a running stage has: the images, its context, and what its ancestors left."""

    splits: Splits
    cache: StageCache
    ctx: Context = field(default_factory=Context)
    _opened: dict[str, Any] = field(default_factory=dict)

    def images(self, role: str) -> Images:
        return self.splits[role].to(self.ctx.device)

    def stage_result(self, stage: AnyStage) -> StageResult:
        if (stage_result := self.cache.stage_result(stage.key)) is None:
            raise _damaged(stage)
        return stage_result

    def values(self, stage: Stage[V, Any]) -> V:
        if (values := stage.stored_values(self.cache)) is None:
            raise _damaged(stage)
        return values

    def tensors(self, stage: Stage[Any, T]) -> T:
        if stage.key not in self._opened:
            if (content := self.cache.tensors(stage.key, self.stage_result(stage))) is None:
                raise _damaged(stage)
            self._opened[stage.key] = unpack(content)
        tensors: T = self._opened[stage.key]
        return tensors


def _damaged(stage: AnyStage) -> StageError:
    return StageError(f"The result of “{stage.label}” is damaged; run again to rebuild it")

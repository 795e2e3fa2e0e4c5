"""Building stages: the ones that every track needs, and a track's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from arena.api.attack import Attack
from arena.api.defense import (
    Defense,
    Phase,
    Sum,
    overrides,
    parts,
    training_parts,
)
from arena.api.model import Model
from arena.api.score import Score
from arena.api.views import GanBudget
from arena.data.splits import Splits
from arena.engine.protocol.schema import Protocol
from arena.engine.stages.client_alone import RATE_SHARE, ClientAlone
from arena.engine.stages.given import GivenBlueprint, Load
from arena.engine.stages.moments import epochs_to_keep
from arena.engine.stages.prior import PublicGan
from arena.engine.stages.release import Release, released_parts
from arena.engine.stages.stage import AnyStage, MatchScores, Stage
from arena.engine.stages.training import Train
from arena.errors import InputError, explain, require
from arena.plugins.entrants import Entrant
from arena.plugins.identity import label
from arena.plugins.trained import TrainedModel, trained_part
from arena.store.records import Effort
from arena.training.recipe import Blueprint, Recipe, plan_phases

S = TypeVar("S", bound=AnyStage)
V = TypeVar("V")


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedProtocol:
    """A protocol with its names resolved."""

    protocol: Protocol
    splits: Splits
    models: Sequence[tuple[Model, int]]
    """Each with its cut. The first is the victim; the others serve multi-target attacks."""
    scores: Mapping[str, Entrant[Score]]
    """Those that the protocol adds, by label."""
    variant: str = ""
    """What tells it from the others in a study."""

    @cached_property
    def recipe(self) -> Recipe:
        training = self.protocol.training
        return Recipe(
            **training.model_dump(exclude={"epochs", "min_steps", "clients", "lr", "augment"}),
            augment=tuple(sorted(set(training.augment))),
        )

    @cached_property
    def solo_recipe(self) -> Recipe:
        """Return the recipe for a phase with a single client."""
        return replace(self.recipe, participation=1.0, class_share=None)


@dataclass(frozen=True)
class Prospect:
    """This is how an attack stands on the attacker's own images, when the next round is decided."""

    privacy: float
    expected_gain: float
    wants_more: bool
    """It tells whether a doubling is allowed, and is expected to lower the entry's score."""


@dataclass(frozen=True, kw_only=True)
class PlannedMatch:
    """The stages of one match."""

    attack: Entrant[Attack]
    stage: Stage[MatchScores, Any]
    """This stage scores the leakage."""
    epoch: int | None = None
    flags: tuple[str, ...] = ()
    tried: Sequence[AnyStage] = ()
    """Further stages whose time and failures count for this match."""
    effort: Effort | None = None
    held_out_privacy: float | None = None
    prospect: Prospect | None = None
    most_to_come: int = 0
    """A bound on the stages that results may yet add to it."""


class Unfinished(Exception):
    """A planner asked for the values of a stage that has yet to end."""


@dataclass
class Graph:
    """The stages around one defense and one seed.

    Equal stages are made once, so release-only defenses share the undefended model.
    """

    resolved: ResolvedProtocol
    defense: Entrant[Defense]
    seed: int
    known: dict[str, AnyStage] = field(default_factory=dict)
    """Every stage that is wanted, by key. Parents come before their children."""
    read: Callable[[AnyStage], Any] = lambda stage: None
    diverged: Callable[[AnyStage], bool] = lambda stage: False
    """Whether a stage that failed did so because training diverged."""
    reached: Mapping[str, int] = field(default_factory=dict)
    """Earlier runs on this board doubled the attack of each of these stages so often."""
    granted: int = 0
    """In so many rounds, the entry's rank was open and it was granted more effort."""
    awaited: set[str] = field(default_factory=set)

    def add(self, kind: type[S], name: str, seed: int | None = None, /, **fields: Any) -> S:
        seed = self.seed if seed is None else seed
        text = ", ".join(filter(None, [name, self.resolved.variant, f"seed {seed}" * bool(seed)]))
        stage = kind(label=text, seed=seed, data=self.resolved.splits.fingerprint, **fields)
        known = self.known.setdefault(stage.key, stage)
        assert isinstance(known, kind)
        return known

    def values(self, stages: Sequence[Stage[V, Any]]) -> list[V | None] | None:
        """What these stages found, with None for any that failed; or None until all have ended.

        This is all that a track may decide on. It is asked again when they have ended.
        """
        found, waiting = [], set()
        for stage in stages:
            try:
                found.append(self.read(stage))
            except Unfinished:
                waiting.add(stage.key)
        self.awaited |= waiting
        return None if waiting else found

    @cached_property
    def phases(self) -> list[Phase]:
        training, splits = self.resolved.protocol.training, self.resolved.splits
        name = self.defense.label
        try:
            phases = plan_phases(
                self.defense.plugin, training.epochs, training.clients, training.lr
            )
        except Exception as error:
            reason = error if isinstance(error, InputError) else explain(error)
            raise InputError(f"{name}: {reason}") from error
        for phase in phases:
            require(
                splits.has(phase.data),
                f"{name} trains on {phase.data} data, and the protocol has none; set "
                + ("data.source or data.source_data" if phase.data == "source" else "[classes]"),
            )
            require(
                splits.classes(phase.data) > 1,
                f"{name} trains on {phase.data} data, which must have several classes",
            )
        return phases

    def train(self, target: int = 0) -> Train:
        """The last phase of training, for the victim's model or a further one."""
        if given := trained_part(self.phases[-1].defense):
            return self._load(given)
        resolved, train = self.resolved, None
        model, cut = resolved.models[target]
        attacked = resolved.protocol.activations.epochs
        for phase in self.phases:
            last = phase is self.phases[-1]
            name = f"{'train' if last else 'pre-train'} {self.defense.label}"
            # An earlier phase on the private images is attacked with the first epoch.
            own = attacked if last or attacked is None else [1] * (1 in attacked)
            is_attacked = phase.data == "private" and not target
            train = self.add(
                Train,
                f"{name} on {label(model)}" if target else name,
                blueprint=Blueprint(model, cut, self.seed),
                phase=replace(phase, defense=Sum(training_parts(phase.defense))),
                recipe=resolved.recipe if phase.clients > 1 else resolved.solo_recipe,
                role=phase.data,
                previous=train,
                kept_epochs=epochs_to_keep(own, phase.epochs) if is_attacked else (),
            )
        assert train is not None
        return train

    def _load(self, given: TrainedModel) -> Load:
        """Every seed, sum and target shares the one model that its user has trained."""
        (phase,) = plan_phases(Sum(), epochs=0, clients=1, lr=0)
        fields = {"blueprint": GivenBlueprint.of(given), "phase": phase, "recipe": Recipe()}
        return self.add(Load, f"load {label(given)}", 0, role="private", **fields)

    def release(self) -> Release:
        section = self.resolved.protocol.activations
        return self.add(
            Release,
            f"release {self.defense.label}",
            train=self.train(),
            parts=released_parts(self.phases[-1].defense),
            victim_count=section.images,
            role=section.victims,
        )

    def client_alone(self) -> Release | None:
        """Return the control that needs no server. It trains by the same recipe."""
        resolved, training = self.resolved, self.resolved.protocol.training
        (phase,) = plan_phases(Sum(), training.epochs, training.clients, RATE_SHARE * training.lr)
        train = self.add(
            Train,
            "train the client alone",
            blueprint=ClientAlone(*resolved.models[0], self.seed),
            phase=phase,
            recipe=resolved.recipe if phase.clients > 1 else resolved.solo_recipe,
            role="private",
        )
        return self.add(Release, "test the client alone", train=train, parts=[], victim_count=2)

    def keeping(self, keep: Callable[[Defense], bool]) -> "Graph":
        """The graph of the defense's parts that pass this test. It adds to the same stages."""
        kept = Sum(list(filter(keep, parts(self.defense.plugin))))
        return replace(self, defense=replace(self.defense, plugin=kept))

    @property
    def acts_after_training(self) -> bool:
        """Whether the defense has a perturbation that training never saw."""
        members = parts(self.phases[-1].defense)
        return any(overrides(part, "release") and not part.in_training for part in members)

    def public_gan(self) -> PublicGan:
        budget = GanBudget(**self.resolved.protocol.classes.gan.model_dump())
        return self.add(PublicGan, "public GAN", budget=budget)

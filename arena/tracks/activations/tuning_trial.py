"""These stages try one setting of a defense, on no private image."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

from arena.api.attack import Attack
from arena.api.defense import Defense, shapes_training
from arena.api.score import Score
from arena.attacks.refiner import Refiner
from arena.engine.stages.graph import Graph, ResolvedProtocol
from arena.engine.stages.release import Sending
from arena.engine.stages.stage import AnyStage, NoValues, Stage, StageInputs, T, V, lineage
from arena.plugins import registry
from arena.plugins.entrants import instantiate
from arena.plugins.identity import label
from arena.scoring.reconstructions import measure
from arena.seeding import stream
from arena.state import capture, restore
from arena.toolkit.pairs import is_random
from arena.tracks.activations.attempt import Attempt
from arena.training.deployment import Deployed
from arena.training.interception import intercept

GUIDE_LIMITS = {"steps": 10, "rounds": 2, "width": 16}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Trial(Stage[V, T]):
    release: Sending[Any, Any]
    """It only builds the victim. It is no parent, since a trial needs nothing that it measures."""
    fitted: "FitDefense | None" = None

    @property
    def parents(self) -> Sequence[AnyStage]:
        return [*self.release.parents, *filter(None, [self.fitted])]

    @property
    def parts(self) -> Sequence[Defense]:
        return self.release.parts

    @property
    def plugins(self) -> Sequence[Any]:
        return [*self.parts, *super().plugins]

    def settings(self) -> Any:
        return self.release.settings()

    def victim(self, inputs: StageInputs) -> Deployed:
        """The release's stream gives it the secrets that it will have if it is chosen."""
        release, private = self.release, inputs.images("private")
        if self.fitted:
            unfitted = copy.copy(self.parts[0])
            vars(unfitted)["fit"] = lambda client, data: None
            release = replace(release, parts=[unfitted])
        with stream(release.seed, release.name):
            victim = release.deploy(inputs, private, fresh=False)
            if self.fitted:
                restore(vars(victim.send.parts[0]), inputs.tensors(self.fitted), inputs.ctx.device)
            intercept(victim.send, private[:2].floats())
        return victim


@dataclass(frozen=True, eq=False, kw_only=True)
class FitDefense(_Trial[NoValues, tuple[str, Any]]):
    """All trials share what the defense's `fit` learns, if that ignores the tuned parameter."""

    name = "FitDefense"
    kind = "prepare"

    def run(self, inputs: StageInputs) -> tuple[NoValues, tuple[str, Any]]:
        (part,) = self.victim(inputs).send.parts
        own = {key: value for key, value in vars(part).items() if key not in part.fit_ignores}
        return NoValues(), capture(own)


@dataclass(frozen=True)
class Priced:
    accuracy: float
    images: int


@dataclass(frozen=True, eq=False, kw_only=True)
class PriceTrial(_Trial[Priced, None]):
    name = "PriceTrial"
    kind = "score"
    values_type = Priced

    def run(self, inputs: StageInputs) -> tuple[Priced, None]:
        priced, draws, attacked, _ = self.release.tuning_images(inputs)
        victim = self.victim(inputs)
        draws = draws if is_random(victim.send, attacked.floats()) else 1
        # Each setting draws noise of its own, so that the curve through them averages it out.
        with stream(self.seed, self.name, *map(label, self.parts)):
            accuracy = fmean(self.release.utility(victim, priced) for _ in range(draws))
        return Priced(accuracy, len(priced)), None


@dataclass(frozen=True)
class Guided:
    score: float


@dataclass(frozen=True, eq=False, kw_only=True)
class GuideTrial(_Trial[Guided, None]):
    """A short attack goes through the victim's own copy, so that no secret can mislead a search."""

    name = "GuideTrial"
    kind = "attack"
    values_type = Guided
    guide: Attack
    score: Score

    def run(self, inputs: StageInputs) -> tuple[Guided, None]:
        *_, attacked, auxiliary = self.release.tuning_images(inputs)
        send = self.victim(inputs).send
        attempt = Attempt(attack=self.guide, auxiliary=auxiliary, victims=attacked, ctx=inputs.ctx)
        found = attempt.run(intercept(send, attacked.floats()), send, lambda: send).reconstructions
        return Guided(measure(self.score, found, attacked.floats()).summary), None


Trial = TypeVar("Trial", bound=_Trial[Any, Any])


def price_trial(graph: Graph) -> PriceTrial:
    return _add(graph, PriceTrial, f"try {graph.defense.label}")


def guide_trial(graph: Graph, guide: Attack, score: Score) -> GuideTrial:
    return _add(graph, GuideTrial, f"try attacking {graph.defense.label}", guide=guide, score=score)


def _add(graph: Graph, kind: type[Trial], name: str, **fields: Any) -> Trial:
    release = replace(graph, known={}).release()
    for training in reversed(list(lineage(*release.parents))):
        graph.known.setdefault(training.key, training)
    if shared := _shared_fit(release.parts):
        plain = replace(release, parts=[shared])
        fields["fitted"] = graph.add(FitDefense, f"fit {label(shared)}", release=plain)
    return graph.add(kind, name, release=release, **fields)


def _shared_fit(parts: Sequence[Defense]) -> Defense | None:
    """If its `fit` ignores some fields, return the defense with those at their defaults."""
    if len(parts) != 1 or not parts[0].fit_ignores or shapes_training(parts[0]):
        return None
    defaults = {key: getattr(type(parts[0]), key) for key in parts[0].fit_ignores}
    return replace(parts[0], **defaults)  # type: ignore[type-var]


def short_refiner(resolved: ResolvedProtocol) -> Attack:
    own = instantiate(Refiner, resolved.protocol.defaults.get(registry.name_of(Refiner), {}))
    sizes = {key: min(getattr(own, key), most) for key, most in GUIDE_LIMITS.items()}
    return replace(own, **sizes, adaptive=True)

"""Stages of the activation track: each attack reconstructs, and its images are measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

from torch import Tensor

from arena.api.attack import Attack
from arena.api.context import Loops, loops_of
from arena.api.images import Images
from arena.api.score import Score
from arena.api.views import ActivationView, ArchitectureView, PriorView
from arena.engine.stages.prior import PublicGan
from arena.engine.stages.release import SendingTrained
from arena.engine.stages.stage import MatchScores, Stage, StageInputs
from arena.scoring.reconstructions import control_scores, measure, pictures
from arena.scoring.sampling import pseudo_values
from arena.seeding import stream_seed
from arena.store.tracks import RECOVERED
from arena.tracks.activations.attempt import Attempt
from arena.tracks.activations.track_info import recovered


@dataclass(frozen=True)
class Attacked:
    flags: list[str]


class Reconstructions(TypedDict):
    reconstructions: Tensor
    rehearsed: Tensor
    loops: Loops


@dataclass(frozen=True, eq=False, kw_only=True)
class Reconstruct(Stage[Attacked, Reconstructions]):
    name = "Reconstruct"
    kind = "attack"
    values_type = Attacked
    release: SendingTrained[Any, Any]
    attack: Attack
    view: type
    held_out: int
    """How many auxiliary images are kept from the attack, to judge its progress by."""
    gan: PublicGan | None = None
    earlier: "Reconstruct | None" = None
    """The same attack at half the budget."""

    @property
    def activity(self) -> str:
        return repr(self.attack)

    def settings(self) -> Any:
        return [self.held_out]

    def victims(self, inputs: StageInputs) -> Images:
        return self.release.victims(inputs)

    def held_out_images(self, inputs: StageInputs) -> Images:
        return inputs.splits["auxiliary"][: self.held_out].to(inputs.ctx.device)

    def run(self, inputs: StageInputs) -> tuple[Attacked, Reconstructions]:
        auxiliary = inputs.images("auxiliary")[self.held_out :]
        own_copy = self.release.deploy(inputs, auxiliary, fresh=True).send
        answer = Attempt(
            attack=self.attack,
            auxiliary=auxiliary,
            victims=self.victims(inputs),
            ctx=inputs.ctx,
            held_out=self.held_out_images(inputs),
            earlier=inputs.tensors(self.earlier)["loops"] if self.earlier else {},
            adapt_view=partial(self._own_view, inputs),
            reads_messages=self.view is not ArchitectureView,
        ).run(inputs.tensors(self.release), own_copy, lambda: self.release.victim(inputs).send)
        return Attacked(answer.flags), Reconstructions(
            reconstructions=answer.reconstructions,
            rehearsed=answer.rehearsed,
            loops=loops_of(inputs.ctx) if self.held_out and self.attack.budget_parameter else {},
        )

    def _own_view(self, inputs: StageInputs, view: ActivationView) -> object:
        if self.gan:
            return PriorView(**vars(view), prior=self.gan.prior(inputs))
        if self.view is not ArchitectureView:
            return view
        data, train = inputs.images("auxiliary"), self.release.train
        # The victim's seed would hand over its initial weights.
        blueprint = train.blueprint.with_other_weights(stream_seed("clone", self.seed))
        clone, _ = blueprint.build(
            self.release.parts, data, inputs.splits.classes(), inputs.ctx.device
        )
        return ArchitectureView(
            activations=view.activations,
            image_shape=data.shape,
            clone=clone.client.requires_grad_(),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Guess(Stage[MatchScores, None]):
    """The controls: what guesses score that had no activations at all."""

    name = "Guess"
    kind = "score"
    values_type = MatchScores
    scores: Mapping[str, Score]
    victim_count: int
    role: str = "private"

    def settings(self) -> Any:
        return [list(self.scores), self.victim_count, self.role]

    def run(self, inputs: StageInputs) -> tuple[MatchScores, None]:
        victims = inputs.splits[self.role][: self.victim_count].to(inputs.ctx.device)
        return MatchScores(
            scores=control_scores(self.scores, inputs.images("auxiliary"), victims)
        ), None


@dataclass(frozen=True, kw_only=True)
class Measured(MatchScores):
    rehearsal: float | None
    """The ranking score on the attacker's held-out images, which alone may steer her budget."""


class MatchPictures(TypedDict):
    pictures: dict[str, Tensor]
    per_image: dict[str, Tensor]
    originals: Tensor
    labels: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Measure(Stage[Measured, MatchPictures]):
    """Apart from the attack, so that a new score replays nothing."""

    name = "Measure"
    kind = "score"
    values_type = Measured
    attempt: Reconstruct
    controls: Guess
    ranks_by: str

    def settings(self) -> Any:
        return self.ranks_by

    def run(self, inputs: StageInputs) -> tuple[Measured, MatchPictures]:
        found, device = inputs.tensors(self.attempt), inputs.ctx.device
        victims = self.attempt.victims(inputs)
        images, originals = found["reconstructions"], victims.floats()
        scores = self.controls.scores
        measured = {n: measure(score, images.to(device), originals) for n, score in scores.items()}
        rehearsal = None
        if held_out := self.attempt.held_out_images(inputs):
            rehearsed = found["rehearsed"].to(device)
            rehearsal = measure(scores[self.ranks_by], rehearsed, held_out.floats()).summary
        summaries = {name: one.summary for name, one in measured.items()}
        summaries |= inputs.values(self.controls).scores
        summaries[RECOVERED] = recovered(summaries, self.ranks_by, scores[self.ranks_by])
        summaries |= self.attempt.release.circumstances(inputs)
        samples = pseudo_values(scores[self.ranks_by], measured[self.ranks_by].per_image, originals)
        flags = inputs.values(self.attempt).flags
        values = Measured(scores=summaries, samples=samples, flags=flags, rehearsal=rehearsal)
        return values, MatchPictures(
            originals=victims.pixels,
            labels=victims.labels,
            pictures=pictures(measured[self.ranks_by].adjusted.clamp(0, 1), originals),
            per_image={name: one.per_image for name, one in measured.items()},
        )

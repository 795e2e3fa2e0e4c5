"""Stages of the activation track: each attack reconstructs, and its images are measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict

from torch import Tensor

from arena.api.attack import Attack
from arena.api.context import Loops, loops_of
from arena.api.images import Images
from arena.api.score import Score
from arena.api.views import ActivationView, ArchitectureView, PriorView
from arena.engine.stages.prior import PublicGan
from arena.engine.stages.release import Release
from arena.engine.stages.stage import Stage, Verdict, Workbench
from arena.scoring.reconstructions import control_scores, measure, pictures
from arena.seeding import stream_seed
from arena.tracks.activations.attempt import Attempt
from arena.tracks.activations.sheet import is_disguised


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
    release: Release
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

    def held_out_images(self, bench: Workbench) -> Images:
        return bench.splits["auxiliary"][: self.held_out].to(bench.ctx.device)

    def run(self, bench: Workbench) -> tuple[Attacked, Reconstructions]:
        auxiliary = bench.images("auxiliary")[self.held_out :]
        own_copy = self.release.deploy(bench, auxiliary, fresh=True).send
        answer = Attempt(
            attack=self.attack,
            auxiliary=auxiliary,
            victims=self.release.victims(bench),
            ctx=bench.ctx,
            held_out=self.held_out_images(bench),
            earlier=bench.tensors(self.earlier)["loops"] if self.earlier else {},
            adapt_view=partial(self._own_view, bench),
            reads_messages=self.view is not ArchitectureView,
        ).run(bench.tensors(self.release), own_copy, lambda: self.release.victim(bench).send)
        return Attacked(answer.flags), Reconstructions(
            reconstructions=answer.reconstructions,
            rehearsed=answer.rehearsed,
            loops=loops_of(bench.ctx) if self.held_out and self.attack.budget_parameter else {},
        )

    def _own_view(self, bench: Workbench, view: ActivationView) -> object:
        if self.gan:
            return PriorView(**vars(view), prior=self.gan.prior(bench))
        if self.view is not ArchitectureView:
            return view
        data, train = bench.images("auxiliary"), self.release.train
        # The victim's seed would hand over its initial weights.
        blueprint = replace(train.blueprint, seed=stream_seed("clone", self.seed))
        clone, _ = blueprint.build(
            self.release.parts, data, bench.splits.classes(), bench.ctx.device
        )
        return ArchitectureView(
            activations=view.activations,
            image_shape=data.shape,
            clone=clone.client.requires_grad_(),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Guess(Stage[Verdict, None]):
    """The controls: what guesses score that had no activations at all."""

    name = "Guess"
    kind = "score"
    values_type = Verdict
    scores: Mapping[str, Score]
    victim_count: int

    def settings(self) -> Any:
        return [list(self.scores), self.victim_count]

    def run(self, bench: Workbench) -> tuple[Verdict, None]:
        victims = bench.splits["private"][: self.victim_count].to(bench.ctx.device)
        return Verdict(scores=control_scores(self.scores, bench.images("auxiliary"), victims)), None


@dataclass(frozen=True, kw_only=True)
class Measured(Verdict):
    rehearsal: float | None
    """The ranking score on the attacker's held-out images, which alone may steer her budget."""


class Evidence(TypedDict):
    pictures: dict[str, Tensor]
    per_image: dict[str, Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Measure(Stage[Measured, Evidence]):
    """Apart from the attack, so that a new score replays nothing."""

    name = "Measure"
    kind = "score"
    values_type = Measured
    attempt: Reconstruct
    controls: Guess
    ranks_by: str

    def settings(self) -> Any:
        return self.ranks_by

    def run(self, bench: Workbench) -> tuple[Measured, Evidence]:
        found, device = bench.tensors(self.attempt), bench.ctx.device
        images, originals = found["reconstructions"], self.attempt.release.victims(bench).floats()
        scores = self.controls.scores
        measured = {n: measure(score, images.to(device), originals) for n, score in scores.items()}
        rehearsal = None
        if held_out := self.attempt.held_out_images(bench):
            rehearsed = found["rehearsed"].to(device)
            rehearsal = measure(scores[self.ranks_by], rehearsed, held_out.floats()).summary
        summaries = {name: one.summary for name, one in measured.items()}
        summaries |= bench.values(self.controls).scores
        flags = [*bench.values(self.attempt).flags, *["disguised"] * is_disguised(summaries)]
        return Measured(scores=summaries, flags=flags, rehearsal=rehearsal), Evidence(
            pictures=pictures(measured[self.ranks_by].adjusted.clamp(0, 1), originals),
            per_image={name: one.per_image for name, one in measured.items()},
        )

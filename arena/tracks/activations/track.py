"""The activation track."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from arena.api.attack import Attack
from arena.api.views import ActivationView, ArchitectureView, PriorView
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.errors import require, unknown
from arena.plugins.annotations import view_among
from arena.plugins.entrants import Entrant
from arena.plugins.identity import identify
from arena.store.tracks import TrackInfo
from arena.tracks.activations.doubling import budget_of, double_budgets, doubling_of
from arena.tracks.activations.stages import Guess
from arena.tracks.activations.track_info import column_of, describe, scores_of
from arena.tracks.activations.tuning_trial import TuningTrial, tuning_trial_of
from arena.tracks.track import Track, require_no_preparation, require_public_images

MIN_HELD_OUT, MAX_HELD_OUT = 4, 256


class ActivationTrack(Track):
    name = "activations"
    views = (ActivationView, PriorView, ArchitectureView)

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        section, scores = resolved.protocol.activations, scores_of(resolved.scores)
        if section.rank_by not in scores:
            raise unknown("score in activations.rank_by:", section.rank_by, scores)
        return describe(self.name, resolved.scores, section.rank_by, section.doublings)

    def rules(self, resolved: ResolvedProtocol) -> dict[str, Any]:
        section = resolved.protocol.activations
        ranking = scores_of(resolved.scores)[section.rank_by]
        return section.model_dump() | {"rank_by": identify(ranking)}

    def check(self, resolved: ResolvedProtocol, attacks: Sequence[Entrant[Attack]]) -> None:
        require(
            len(resolved.splits["auxiliary"]) >= 2 * _held_out(resolved),
            f"activations.doublings needs at least {2 * MIN_HELD_OUT} auxiliary images",
        )
        for attack in attacks:
            if view_among(type(attack.plugin), self.views) is PriorView:
                require_public_images(resolved, attack)
            require_no_preparation(attack)
            budget_of(attack.plugin)

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        section, scores = graph.resolved.protocol.activations, scores_of(graph.resolved.scores)
        controls = graph.add(
            Guess, "score the guesses", 0, scores=scores, victim_count=section.images
        )
        ranking = column_of(section.rank_by, scores[section.rank_by])
        for epoch in (None, *graph.train().kept_epochs):
            release, doubled_attacks = graph.release(epoch), []
            for attack in attacks:
                view = view_among(type(attack.plugin), self.views)
                doubling = doubling_of(
                    graph,
                    attack.label,
                    attack.plugin,
                    controls,
                    section.rank_by,
                    release=release,
                    view=view,
                    held_out=_held_out(graph.resolved),
                    gan=graph.public_gan() if view is PriorView else None,
                )
                before = graph.efforts.get((attack.version, epoch))
                doubled_attacks.append(replace(doubling, reached=before.doublings if before else 0))
            double_budgets(graph, doubled_attacks, ranking, section.doublings)
            for attack, doubling in zip(attacks, doubled_attacks, strict=True):
                yield PlannedMatch(
                    attack=attack,
                    stage=doubling.best,
                    epoch=epoch,
                    flags=("bypassed",) if epoch and graph.acts_after_training else (),
                    tried=doubling.levels,
                    effort=doubling.effort,
                    most_to_come=2
                    * (section.doublings + 1 - len(doubling.levels))
                    * bool(doubling.effort),
                )

    def tuning_trial(self, graph: Graph) -> TuningTrial:
        return tuning_trial_of(graph)


def _held_out(resolved: ResolvedProtocol) -> int:
    if not resolved.protocol.activations.doublings:
        return 0
    return min(MAX_HELD_OUT, max(MIN_HELD_OUT, len(resolved.splits["auxiliary"]) // 10))

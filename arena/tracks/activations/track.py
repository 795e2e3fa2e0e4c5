"""The activation track, which measures leakage in use."""

from collections.abc import Iterator, Sequence
from typing import Any

from arena.api.attack import Attack
from arena.api.score import Score
from arena.api.views import ActivationView, ArchitectureView, PriorView
from arena.engine.stages.graph import Graph, PlannedMatch, ResolvedProtocol
from arena.engine.stages.release import SendingTrained
from arena.errors import unknown
from arena.plugins.annotations import view_among
from arena.plugins.entrants import Entrant
from arena.plugins.identity import identify
from arena.store.tracks import TrackInfo
from arena.tracks.activations.doubling import budget_of, double_for_ranks, doubling_of
from arena.tracks.activations.stages import Guess
from arena.tracks.activations.track_info import column_of, describe, scores_of
from arena.tracks.activations.tuning_trial import short_refiner
from arena.tracks.track import Track, require_no_preparation, require_public_images

MIN_HELD_OUT, MAX_HELD_OUT = 4, 256


class ActivationTrack(Track):
    name = "activations"
    views = (ActivationView, PriorView, ArchitectureView)

    def track_info(self, resolved: ResolvedProtocol) -> TrackInfo:
        section, scores = resolved.protocol.activations, scores_of(resolved.scores)
        if section.rank_by not in scores:
            raise unknown("score in activations.rank_by:", section.rank_by, scores)
        return describe(self.name, resolved.scores, section.rank_by, _doublings(resolved))

    def rules(self, resolved: ResolvedProtocol) -> dict[str, Any]:
        section = resolved.protocol.activations
        ranking = scores_of(resolved.scores)[section.rank_by]
        return section.model_dump() | {"rank_by": identify(ranking)}

    def check(self, resolved: ResolvedProtocol, attacks: Sequence[Entrant[Attack]]) -> None:
        for attack in attacks:
            if view_among(type(attack.plugin), self.views) is PriorView:
                require_public_images(resolved, attack)
            require_no_preparation(attack)
            budget_of(attack.plugin)

    def sendings(self, graph: Graph) -> Iterator[tuple[int | None, SendingTrained[Any, Any]]]:
        """Yield the stages whose messages are attacked, each with the epoch that names it."""
        yield None, graph.release()

    def planned_matches(
        self, graph: Graph, attacks: Sequence[Entrant[Attack]]
    ) -> Iterator[PlannedMatch]:
        section, scores = graph.resolved.protocol.activations, scores_of(graph.resolved.scores)
        ranking = column_of(section.rank_by, scores[section.rank_by])
        doublings, played = _doublings(graph.resolved), []
        for epoch, release in self.sendings(graph):
            controls = guesses(graph, release.role)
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
                # Entries that send the very same messages share this stage, and so its effort.
                doubling.reached = graph.reached.get(doubling.levels[0].attempt.key, 0)
                played.append((attack, epoch, doubling))
        prospects = double_for_ranks(graph, [one for *_, one in played], ranking, doublings)
        for (attack, epoch, doubling), prospect in zip(played, prospects, strict=True):
            effort = doubling.effort(
                expected_gain=doubling.expected_gain(ranking) if doublings else None
            )
            yield PlannedMatch(
                attack=attack,
                stage=doubling.best,
                epoch=epoch,
                tried=doubling.levels,
                effort=effort,
                held_out_privacy=min(doubling.privacy, default=None),
                prospect=prospect,
                most_to_come=2 * (doublings + 1 - len(doubling.levels)) * bool(effort),
            )

    def guide(self, resolved: ResolvedProtocol) -> tuple[Attack, Score]:
        score = scores_of(resolved.scores)[resolved.protocol.activations.rank_by]
        return short_refiner(resolved), score


def guesses(graph: Graph, role: str) -> Guess:
    """Return the stage that guesses this role's attacked images. Every seed shares it."""
    scores, count = scores_of(graph.resolved.scores), graph.resolved.protocol.activations.images
    name = f"guess the {role} images"
    return graph.add(Guess, name, 0, scores=scores, victim_count=count, role=role)


def _doublings(resolved: ResolvedProtocol) -> int:
    """Progress is judged on held-out auxiliary images, so too few of them allow no doubling."""
    has_enough = len(resolved.splits["auxiliary"]) >= 2 * MIN_HELD_OUT
    return resolved.protocol.activations.doublings * has_enough


def _held_out(resolved: ResolvedProtocol) -> int:
    if not _doublings(resolved):
        return 0
    return min(MAX_HELD_OUT, max(MIN_HELD_OUT, len(resolved.splits["auxiliary"]) // 10))

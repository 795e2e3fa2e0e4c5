"""The activation track."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from arena.api.attack import Attack
from arena.api.views import ActivationView, ArchitectureView, PriorView
from arena.engine.stages.graph import Graph, Pairing, Setting
from arena.errors import require, unknown
from arena.plugins.annotations import view_among
from arena.plugins.entrants import Entrant
from arena.plugins.identity import identify
from arena.store.sheets import Sheet
from arena.tracks.activations.ladder import budget_of, climb, ladder_of
from arena.tracks.activations.sheet import column_of, describe, scores_of
from arena.tracks.activations.stages import Guess
from arena.tracks.activations.tryout import Tryout, tryout_of
from arena.tracks.track import Track, require_no_preparation, require_public_images

MIN_HELD_OUT, MAX_HELD_OUT = 4, 256


class ActivationTrack(Track):
    name = "activations"
    views = (ActivationView, PriorView, ArchitectureView)

    def sheet(self, setting: Setting) -> Sheet:
        section, scores = setting.protocol.activations, scores_of(setting.scores)
        if section.rank_by not in scores:
            raise unknown("score in activations.rank_by:", section.rank_by, scores)
        return describe(self.name, setting.scores, section.rank_by, section.doublings)

    def rules(self, setting: Setting) -> dict[str, Any]:
        section = setting.protocol.activations
        ranking = scores_of(setting.scores)[section.rank_by]
        return section.model_dump() | {"rank_by": identify(ranking)}

    def check(self, setting: Setting, attacks: Sequence[Entrant[Attack]]) -> None:
        require(
            len(setting.splits["auxiliary"]) >= 2 * _held_out(setting),
            f"activations.doublings needs at least {2 * MIN_HELD_OUT} auxiliary images",
        )
        for attack in attacks:
            if view_among(type(attack.plugin), self.views) is PriorView:
                require_public_images(setting, attack)
            require_no_preparation(attack)
            budget_of(attack.plugin)

    def pairings(self, graph: Graph, attacks: Sequence[Entrant[Attack]]) -> Iterator[Pairing]:
        section, scores = graph.setting.protocol.activations, scores_of(graph.setting.scores)
        controls = graph.add(
            Guess, "score the guesses", 0, scores=scores, victim_count=section.images
        )
        ranking = column_of(section.rank_by, scores[section.rank_by])
        for epoch in (None, *graph.train().kept_epochs):
            release, ladders = graph.release(epoch), []
            for attack in attacks:
                view = view_among(type(attack.plugin), self.views)
                ladder = ladder_of(
                    graph,
                    attack.label,
                    attack.plugin,
                    controls,
                    section.rank_by,
                    release=release,
                    view=view,
                    held_out=_held_out(graph.setting),
                    gan=graph.public_gan() if view is PriorView else None,
                )
                before = graph.efforts.get((attack.version, epoch))
                ladders.append(replace(ladder, reached=before.doublings if before else 0))
            climb(graph, ladders, ranking, section.doublings)
            for attack, ladder in zip(attacks, ladders, strict=True):
                yield Pairing(
                    attack=attack,
                    stage=ladder.best,
                    epoch=epoch,
                    flags=("bypassed",) if epoch and graph.acts_after_training else (),
                    tried=ladder.rungs,
                    effort=ladder.effort,
                    most_to_come=2
                    * (section.doublings + 1 - len(ladder.rungs))
                    * bool(ladder.effort),
                )

    def tryout(self, graph: Graph) -> Tryout:
        return tryout_of(graph)


def _held_out(setting: Setting) -> int:
    if not setting.protocol.activations.doublings:
        return 0
    return min(MAX_HELD_OUT, max(MIN_HELD_OUT, len(setting.splits["auxiliary"]) // 10))

"""Trying one setting of a defense, on no private image."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from arena.api.attack import Attack
from arena.api.score import Score
from arena.attacks.refiner import Refiner
from arena.engine.stages.graph import Graph
from arena.engine.stages.release import Sending
from arena.engine.stages.stage import Stage, Workbench
from arena.plugins import registry
from arena.plugins.entrants import instantiate
from arena.scoring.reconstructions import measure
from arena.toolkit.pairs import is_random
from arena.tracks.activations.attempt import Attempt
from arena.tracks.activations.sheet import scores_of
from arena.tracks.track import Tried
from arena.training.interception import intercept

GUIDE_STEPS = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class Tryout(Stage[Tried, None]):
    name = "Tryout"
    kind = "attack"
    values_type = Tried
    release: Sending[Any, Any]
    guide: Attack
    score: Score

    def run(self, bench: Workbench) -> tuple[Tried, None]:
        priced, draws, attacked, auxiliary = self.release.tuning_images(bench)
        victim = self.release.victim(bench)
        draws = draws if is_random(victim.send, attacked.floats()) else 1
        price = fmean(self.release.utility(victim, priced) for _ in range(draws))
        own_copy = self.release.deploy(bench, auxiliary, fresh=True).send
        attempt = Attempt(attack=self.guide, auxiliary=auxiliary, victims=attacked, ctx=bench.ctx)
        sent = intercept(victim.send, attacked.floats())
        found = attempt.run(sent, own_copy, lambda: victim.send).reconstructions
        return Tried(price, measure(self.score, found, attacked.floats()).summary), None


def tryout_of(graph: Graph) -> Tryout:
    protocol = graph.setting.protocol
    guide = instantiate(Refiner, protocol.defaults.get(registry.name_of(Refiner), {}))
    return graph.add(
        Tryout,
        f"try {graph.defense.label}",
        release=graph.release(),
        guide=replace(guide, steps=min(guide.steps, GUIDE_STEPS), adaptive=True),
        score=scores_of(graph.setting.scores)[protocol.activations.rank_by],
    )

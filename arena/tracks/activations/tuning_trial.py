"""Trying one setting of a defense, on no private image."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from arena.api.attack import Attack
from arena.api.score import Score
from arena.attacks.refiner import Refiner
from arena.engine.stages.graph import Graph
from arena.engine.stages.release import Sending
from arena.engine.stages.stage import Stage, StageInputs
from arena.plugins import registry
from arena.plugins.entrants import instantiate
from arena.scoring.reconstructions import measure
from arena.toolkit.pairs import is_random
from arena.tracks.activations.attempt import Attempt
from arena.tracks.activations.track_info import scores_of
from arena.tracks.track import TrialScores
from arena.training.interception import intercept

GUIDE_STEPS = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class TuningTrial(Stage[TrialScores, None]):
    name = "Tryout"
    kind = "attack"
    values_type = TrialScores
    release: Sending[Any, Any]
    guide: Attack
    score: Score

    def run(self, inputs: StageInputs) -> tuple[TrialScores, None]:
        priced, draws, attacked, auxiliary = self.release.tuning_images(inputs)
        victim = self.release.victim(inputs)
        draws = draws if is_random(victim.send, attacked.floats()) else 1
        price = fmean(self.release.utility(victim, priced) for _ in range(draws))
        own_copy = self.release.deploy(inputs, auxiliary, fresh=True).send
        attempt = Attempt(attack=self.guide, auxiliary=auxiliary, victims=attacked, ctx=inputs.ctx)
        sent = intercept(victim.send, attacked.floats())
        found = attempt.run(sent, own_copy, lambda: victim.send).reconstructions
        return TrialScores(price, measure(self.score, found, attacked.floats()).summary), None


def tuning_trial_of(graph: Graph) -> TuningTrial:
    protocol = graph.resolved.protocol
    guide = instantiate(Refiner, protocol.defaults.get(registry.name_of(Refiner), {}))
    return graph.add(
        TuningTrial,
        f"try {graph.defense.label}",
        release=graph.release(),
        guide=replace(guide, steps=min(guide.steps, GUIDE_STEPS), adaptive=True),
        score=scores_of(graph.resolved.scores)[protocol.activations.rank_by],
    )

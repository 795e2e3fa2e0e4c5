"""The trials of one search, as stages. A search asks for their results, and knows no stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from arena.api.defense import Defense
from arena.engine.stages.graph import Graph, Unfinished
from arena.engine.stages.stage import AnyStage, Stage, V, lineage
from arena.plugins.entrants import resolve, with_values
from arena.store.records import UNDEFENDED
from arena.tracks.activations.tuning_trial import Priced, guide_trial, price_trial
from arena.tracks.track import Track

Values = dict[str, float]


class Broken(Exception):
    """A trial failed for another reason than that it diverged, so nothing can be chosen."""


class Trials:
    """Each question raises Unfinished until the stages that answer it have ended."""

    def __init__(self, graph: Graph, guide: Track) -> None:
        self.graph, self.guide, self.ranges = graph, guide, graph.defense.ranges
        self.budget, self.seed = graph.resolved.protocol.accuracy_budget, graph.seed
        self.ranking = guide.track_info(graph.resolved).ranking
        undefended = replace(graph, defense=resolve(Defense, [UNDEFENDED], {})[0])
        self.control = price_trial(undefended)
        self.stages: list[AnyStage] = [self.control]
        self.ventures: list[AnyStage] = []
        """These lie beyond the declared range, where the plugin has not promised to work."""

    @cached_property
    def train(self) -> bool:
        """It tells whether each setting needs a training of its own."""
        releases = [self._apart(end).release() for end in (0, 1)]
        return len({tuple(train.key for train in one.parents) for one in releases}) > 1

    def allow(self, values: Values) -> bool:
        """Tell whether the plugin accepts this setting."""
        try:
            replace(self._graph_at(values), known={}).release()
        except Exception:
            return False
        return True

    def prices(self, settings: Sequence[Values]) -> tuple[Priced, list[Priced | None]]:
        """Return the undefended model's result and each setting's, or None if it is too strong."""
        stages = [price_trial(self._graph_at(values)) for values in settings]
        self.graph.values([self.control])
        found = self._results(settings, stages)
        if (undefended := self.graph.values([self.control])) is None:
            raise Unfinished
        if undefended[0] is None:
            raise Broken
        return undefended[0], found

    def scores(self, settings: Sequence[Values]) -> list[float | None]:
        """Return the ranking score of each setting under the guide's short attack."""
        guide = self.guide.guide(self.graph.resolved)
        stages = [guide_trial(self._graph_at(values), *guide) for values in settings]
        return [one.score if one else None for one in self._results(settings, stages)]

    def typical(self, prices: int, scores: int) -> dict[AnyStage, int]:
        """Return stages like those of so many further trials, each with its number."""
        graph = self._apart(0.5)
        priced, guide = price_trial(graph), self.guide.guide(graph.resolved)
        shared = {stage.key for stage in lineage(self._apart(0).release())}
        own = [priced, *(s for s in lineage(*priced.parents) if self.train and s.key not in shared)]
        return dict.fromkeys(own, prices) | {guide_trial(graph, *guide): scores}

    def _apart(self, position: float) -> Graph:
        """The stages of this graph are only looked at, and never run."""
        values = {key: own.at(position) for key, own in self.ranges.items()}
        return replace(self._graph_at(values), known={})

    def _graph_at(self, values: Values) -> Graph:
        return replace(self.graph, defense=with_values(self.graph.defense, values))

    def _results(
        self, settings: Sequence[Values], stages: Sequence[Stage[V, Any]]
    ) -> list[V | None]:
        self.stages += stages
        self.ventures += [
            stage
            for values, stage in zip(settings, stages, strict=True)
            if not all(own.holds(values[key]) for key, own in self.ranges.items())
        ]
        if (found := self.graph.values(stages)) is None:
            raise Unfinished
        for stage, result in zip(stages, found, strict=True):
            if result is None and stage not in self.ventures and not self.graph.diverged(stage):
                raise Broken
        return found

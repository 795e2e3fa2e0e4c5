"""Searching a defense's settings for the most private one within the accuracy budget.

A search is replayed from its start whenever a trial ends, and reads each trial from the store.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from arena.api.defense import Defense
from arena.engine.stages.graph import Graph, Unfinished
from arena.engine.stages.stage import AnyStage
from arena.plugins.entrants import Entrant, resolve, with_values
from arena.store.records import UNDEFENDED, Point, Search
from arena.tracks.track import Track, TrialScores

Position = tuple[float, ...]
"""Each tuned parameter's place in its range, from 0 to 1."""
HALVINGS, HALVINGS_WITHOUT_TRAINING, FINAL_HALVINGS = 6, 8, 3
BATCH, TRIALS_PER_PARAMETER, MOST_SAMPLED = 4, 6, 24


class Broken(Exception):
    """A trial failed for another reason than that it diverged, so nothing can be chosen."""


@dataclass(frozen=True)
class _Candidate:
    position: Position
    values: dict[str, float]
    tried: TrialScores | None
    """It is None if the training diverged."""
    points_lost: float
    privacy: float
    fits: bool


class SettingSearch:
    def __init__(self, graph: Graph, guide: Track) -> None:
        self.graph, self.entrant, self.guide = graph, graph.defense, guide
        self.budget = graph.resolved.protocol.accuracy_budget
        self.score = self.guide.track_info(graph.resolved).ranking
        self._strongest: Position = (1,) * len(self.entrant.ranges)
        self.stages: list[AnyStage] = []
        self.candidates: dict[tuple[float, ...], _Candidate] = {}

    @property
    def most_trials(self) -> int:
        """The undefended model's trial is not counted."""
        if len(self.entrant.ranges) > 1:
            return self._samples + 1 + FINAL_HALVINGS
        return self._halvings + 2

    @property
    def _samples(self) -> int:
        return min(MOST_SAMPLED, TRIALS_PER_PARAMETER * len(self.entrant.ranges))

    @property
    def _halvings(self) -> int:
        releases = [replace(self._graph_at((end,)), known={}).release() for end in (0, 1)]
        ends = [[training.key for training in release.parents] for release in releases]
        return HALVINGS_WITHOUT_TRAINING if ends[0] == ends[1] else HALVINGS

    def run(self) -> tuple[Entrant[Defense], Search]:
        """Raises Unfinished until every trial that it needs has ended."""
        best = self._along_one() if len(self.entrant.ranges) == 1 else self._among_several()
        fitting = [candidate for candidate in self.candidates.values() if candidate.fits]
        strongest = any(one.values == self._values_at(self._strongest) for one in fitting)
        return with_values(self.entrant, best.values), Search(
            guide=self.guide.name,
            chosen=best.values,
            budget=self.budget,
            points_lost=best.points_lost if best.tried else None,
            limit="nothing_fits" if not fitting else "all_fits" if strongest else None,
            points=[
                Point(o.values, *((o.tried.accuracy, o.tried.score) if o.tried else (None, None)))
                for o in self.candidates.values()
            ],
        )

    def _along_one(self) -> _Candidate:
        """Bisect for the strongest setting that fits. An end is tried only if it matters."""
        weak: Position = (0,)
        strong: Position = (1,)
        if not next(iter(self.entrant.ranges.values())).ordered:
            first, second = self._try((0,), (1,))
            # The end that breaks the budget is the stronger; if that does not tell, the guide does.
            if (not first.fits, first.privacy) > (not second.fits, second.privacy):
                weak, strong = strong, weak
            self._strongest = strong
            if first.fits == second.fits:
                return self._best()
        low, high = self._bisect(weak, strong, self._halvings)
        if high == strong and self._try(strong)[0].fits:
            low = strong
        return self._try(low)[0]

    def _bisect(self, fits: Position, fails: Position, halvings: int) -> tuple[Position, Position]:
        for _ in range(halvings):
            middle = tuple((a + b) / 2 for a, b in zip(fits, fails, strict=True))
            fits, fails = (middle, fails) if self._try(middle)[0].fits else (fits, middle)
        return fits, fails

    def _among_several(self) -> _Candidate:
        """Sample with Optuna's TPE, then bisect towards the nearest setting that hid more."""
        self._sample()
        fits = {candidate.fits for candidate in self.candidates.values()}
        if len(fits) == 1:  # The budget's edge has not been met, so it may lie at a corner.
            self._try(self._strongest if fits.pop() else (0,) * len(self._strongest))
        best = self._best()
        beyond = [o for o in self.candidates.values() if not o.fits and o.privacy > best.privacy]
        if best.fits and beyond:
            nearest = min(beyond, key=lambda candidate: candidate.points_lost)
            self._bisect(best.position, nearest.position, FINAL_HALVINGS)
        return self._best()

    def _best(self) -> _Candidate:
        candidates = self.candidates.values()
        return max(candidates, key=lambda o: (o.fits, o.privacy if o.fits else -o.points_lost))

    def _sample(self) -> None:
        import optuna  # Slow to import, and one parameter does without it.

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=BATCH, seed=self.graph.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for _ in range(self._samples // BATCH):
            batch = [study.ask() for _ in range(BATCH)]
            places = [tuple(t.suggest_float(k, 0, 1) for k in self.entrant.ranges) for t in batch]
            for trial, tried in zip(batch, self._try(*places), strict=True):
                # TPE uses only the order: those that fit by privacy, then the rest by their price.
                study.tell(trial, tried.privacy if tried.fits else -1e6 - tried.points_lost)

    def _values_at(self, position: Position) -> dict[str, float]:
        places = zip(self.entrant.ranges.items(), position, strict=True)
        return {key: own.at(place) for (key, own), place in places}

    def _graph_at(self, position: Position) -> Graph:
        return replace(self.graph, defense=with_values(self.entrant, self._values_at(position)))

    def _try(self, *positions: Position) -> Sequence[_Candidate]:
        control = self.guide.tuning_trial(
            replace(self.graph, defense=resolve(Defense, [UNDEFENDED], {})[0])
        )
        tuning_trials = [
            self.guide.tuning_trial(self._graph_at(position)) for position in positions
        ]
        self.stages += [control, *tuning_trials]
        if (found := self.graph.values([control, *tuning_trials])) is None:
            raise Unfinished
        undefended, *results = found
        candidates = []
        for position, tuning_trial, tried in zip(positions, tuning_trials, results, strict=True):
            if undefended is None or (tried is None and not self.graph.diverged(tuning_trial)):
                raise Broken
            lost = round(100 * (undefended.accuracy - tried.accuracy), 9) if tried else 100.0
            privacy = self.score.privacy(tried.score) if tried else float("inf")
            fits = tried is not None and lost <= self.budget
            values = self._values_at(position)
            candidates.append(_Candidate(position, values, tried, lost, privacy, fits))
            self.candidates.setdefault(tuple(values.values()), candidates[-1])
        return candidates

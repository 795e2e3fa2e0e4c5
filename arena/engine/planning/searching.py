"""This module searches a defense's settings for the most private one at the accuracy budget.

A search is replayed from its start whenever a trial ends, and reads each trial from the store.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from arena.engine.planning.price_curve import fit_prices, price_error
from arena.engine.planning.trials import Trials, Values
from arena.plugins.ranges import Range
from arena.store.records import Point, Search

GRID = (0, 0.25, 0.5, 0.75, 1)
USUAL_TRIALS = {True: 4, False: 9}
MOST_TRIALS = {True: 7, False: 16}
"""Both count the prices along one line, by whether each needs a training."""
USUAL_GUIDED, MOST_GUIDED, PEAK_HALVINGS = 3, 5, 3
BATCH, TRIALS_PER_PARAMETER, MOST_SAMPLED = 4, 6, 24
APART = 0.1
"""The guide attack is too rough to order settings that are nearer than this share of a range."""
SAME_SCORE = 0.05


@dataclass(eq=False)
class _Trial:
    values: Values
    accuracy: float | None
    """It is None if the setting diverged."""
    price: float
    estimate: float
    """This is its price as far as all trials tell, and so is free of its own luck."""
    score: float | None = None


@dataclass
class _Line:
    """These settings grow stronger from position 0 to `end`."""

    ranges: dict[str, Range]
    end: float = 1
    trials: dict[float, _Trial] = field(default_factory=dict)

    def at(self, position: float) -> Values:
        return {key: own.at(position) for key, own in self.ranges.items()}

    def position(self, values: Values) -> float:
        """Rounding moves a setting, so this tells where it really is."""
        return max(own.position(values[key]) for key, own in self.ranges.items())

    def is_new(self, position: float) -> bool:
        return all(trial.values != self.at(position) for trial in self.trials.values())


class SettingSearch:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.ranges, self.budget = trials, trials.ranges, trials.budget
        self.tried: dict[tuple[float, ...], _Trial] = {}
        self.error = 0.0
        """This is the standard error of a price near the budget."""
        self.aim = self.budget
        self._strongest: Values = {}

    def to_come(self, most: bool) -> tuple[int, int]:
        """Return how many more prices and guide attacks it needs: at `most`, or else as a rule."""
        several = len(self.ranges) > 1
        sampled = (self._samples + 1 + len(self.ranges)) * several
        prices = (MOST_TRIALS if most else USUAL_TRIALS)[self.trials.train]
        guided = MOST_GUIDED + 2 if most else USUAL_GUIDED
        near_peak = 2 * PEAK_HALVINGS * (most and not self.trials.train)
        left = sampled + prices + near_peak - len(self.tried) - 1
        return max(0, left), sampled + guided + near_peak

    @property
    def _samples(self) -> int:
        return min(MOST_SAMPLED, TRIALS_PER_PARAMETER * len(self.ranges))

    @property
    def _slack(self) -> float:
        """A price that is over the budget by no more than this cannot be told from it."""
        return 0.8 * self.error

    def run(self) -> Search:
        """It raises Unfinished until every trial that it needs has ended."""
        best = self._along(self._only_line()) if len(self.ranges) == 1 else self._among_several()
        self._guide([best])
        idle = [key for key in self.ranges if self._is_idle(key, best)]
        limit: Literal["nothing_fits", "all_fits"] | None = None
        if not self._fits(best):
            limit = "nothing_fits"
        elif best.values == self._strongest and best.estimate < self.budget - self._slack:
            limit = "all_fits"
        return Search(
            guide=self.trials.guide.name,
            chosen=best.values,
            budget=self.budget,
            points_lost=None if best.accuracy is None else best.price,
            limit=limit,
            points=[Point(one.values, one.accuracy, one.score) for one in self.tried.values()],
            idle=idle,
        )

    def _only_line(self) -> _Line:
        ((key, own),) = self.ranges.items()
        if own.ordered:
            return _Line(self.ranges)
        # The end that breaks the budget is the stronger; if that does not tell, the guide does.
        ends = first, second = self._price({key: own.start}, {key: own.stop})
        if self._fits(first) and self._fits(second):
            self._guide(ends)
            is_reversed = self._privacy(first) > self._privacy(second)
        else:
            is_reversed = first.price > second.price
        line = _Line({key: replace(own, start=own.stop, stop=own.start) if is_reversed else own})
        self._try(line, 0, 1)
        return line

    def _along(self, line: _Line) -> _Trial:
        """Find the setting at the budget, and then see whether a weaker one is more private."""
        self._try(line, *((0.5,) if self.trials.train else GRID))
        while (position := self._next(line)) is not None:
            self._try(line, position)
        self._strongest = line.at(line.end)
        fitting = {place: one for place, one in line.trials.items() if self._fits(one)}
        if not fitting:
            return min(line.trials.values(), key=lambda trial: trial.price)
        close = [place for place, trial in fitting.items() if self._is_close(trial)]
        edge = min(close, key=lambda at: abs(fitting[at].estimate - self.aim), default=max(fitting))
        return self._most_private(line, edge)

    def _next(self, line: _Line) -> float | None:
        """Fit the curve, and return the position to try next, or None if one tried will do."""
        crossing, trials, trains = self._fit(line), line.trials.values(), self.trials.train
        if len(trials) >= MOST_TRIALS[trains]:
            return None
        if not any(trial.price > self.budget + self.error for trial in trials):
            # The price has not been seen to rise, so the curve is only a guess.
            if line.is_new(line.end):
                ahead = max(crossing, max(line.trials) + 2 * APART)
                return ahead if len(trials) < 2 and line.is_new(ahead) else line.end
            if crossing > line.end:
                return self._further(line)
        enough = len(trials) >= (2 if trains else USUAL_TRIALS[False] - 1)
        if enough and any(self._is_close(trial, 1 if trains else 0.2) for trial in trials):
            return None
        position = min(max(crossing, 0), line.end)
        if line.is_new(position):
            return position
        # A whole number that has been tried may have a neighbour on the budget's other side.
        own, *_ = line.ranges.values()
        value, towards = own.at(position), position - line.position(line.at(position))
        neighbour = own.position(value + math.copysign(own.whole, towards * (own.stop - own.start)))
        return neighbour if 0 <= neighbour <= line.end and line.is_new(neighbour) else None

    def _fit(self, line: _Line) -> float:
        """Update the trials' estimates, and return where the price meets the budget."""
        trials = list(line.trials.values())
        slope = max(own.usual_slope for own in line.ranges.values())
        prices = [trial.price for trial in trials]
        curve = fit_prices(list(line.trials), prices, self.aim, self.error, slope)
        # A training has luck of its own, which stays with the model if it is chosen.
        trust, reach = 0.5 if self.trials.train else 1, 0.75 * self._slack
        for trial, fitted in zip(trials, curve.prices, strict=True):
            trial.estimate = trial.price + min(max(trust * (fitted - trial.price), -reach), reach)
        return curve.crossing

    def _further(self, line: _Line) -> float | None:
        """Move the end beyond the declared range, as far as the plugin accepts."""
        wanted = max(own.further(line.end) for own in line.ranges.values())
        if self.trials.train and line.end > 1 and wanted > line.end:
            ends = [line.trials[choose(line.trials)] for choose in (min, max)]
            if self._are_alike(*ends):  # More trainings would show no effect either.
                return None
        low, high = line.end, wanted
        if self.trials.allow(line.at(wanted)):
            low = wanted
        else:
            for _ in range(12):
                middle = (low + high) / 2
                low, high = (middle, high) if self.trials.allow(line.at(middle)) else (low, middle)
        if not line.is_new(low):
            return None
        line.end = line.position(line.at(low))
        return line.end

    def _most_private(self, line: _Line, edge: float) -> _Trial:
        """The guide attacks the setting at the budget and a few weaker ones, which cost less."""
        rivals, price = [edge], line.trials[edge].price
        for place, trial in sorted(line.trials.items(), reverse=True):
            # Two trainings may differ in privacy however near their settings are.
            is_cheaper = self.trials.train and place != edge and trial.price <= price
            if self._fits(trial) and (is_cheaper or place < rivals[-1] - APART):
                rivals.append(place)
        if len(rivals) > MOST_GUIDED and not self.trials.train:
            stride = (len(rivals) - 1) / (MOST_GUIDED - 1)
            rivals = [rivals[round(index * stride)] for index in range(MOST_GUIDED)]
        for halvings in range(1 + PEAK_HALVINGS):
            self._guide(line.trials[place] for place in rivals)
            peak = max(rivals, key=lambda place: self._privacy(line.trials[place]))
            best, last = line.trials[peak], self.trials.train or halvings == PEAK_HALVINGS
            if last or self._are_alike(best, line.trials[edge], in_price=False):
                break
            weaker = max((place for place in rivals if place < peak), default=peak)
            stronger = min(place for place in rivals if place > peak)
            places = self._try(line, (weaker + peak) / 2, (peak + stronger) / 2)
            rivals += [at for at in places if at not in rivals and self._fits(line.trials[at])]
        return best

    def _among_several(self) -> _Trial:
        """Sample with Optuna's TPE, then follow the line from the best to the nearest beyond it."""
        self._sample()
        sampled = list(self.tried.values())
        best = max(sampled, key=self._merit)
        hid_more = (trial for trial in sampled if self._privacy(trial) > self._privacy(best))
        beyond = [trial for trial in hid_more if not self._fits(trial)]
        if not self._fits(best):  # The budget's edge has not been met, so it may lie at a corner.
            line = self._line_between({k: own.start for k, own in self.ranges.items()}, best.values)
        elif beyond:
            line = self._line_between(best.values, min(beyond, key=lambda o: o.price).values)
        else:
            line = _Line(self.ranges)
        # Of many samples, the best that fits is likely to have been lucky.
        sure = [o for o in sampled if o.price < self.budget - self._slack]
        found = self._along(line)
        self._guide([found])
        return max([found, *sure], key=self._merit)

    def _line_between(self, weak: Values, strong: Values) -> _Line:
        """It starts a little before `weak`, since the budget may prove to lie there."""
        ranges = {}
        for key, own in self.ranges.items():
            before = 1.5 * own.position(weak[key]) - 0.5 * own.position(strong[key])
            start = own.at(min(max(before, 0), 1))
            ranges[key] = replace(own, start=start, stop=strong[key], is_open=False)
        return _Line(ranges)

    def _merit(self, trial: _Trial) -> tuple[bool, float]:
        return self._fits(trial), self._privacy(trial) if self._fits(trial) else -trial.price

    def _sample(self) -> None:
        import optuna  # It is slow to import, and one parameter does without it.

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=BATCH, seed=self.trials.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        ranges = self.ranges.items()
        for _ in range(self._samples // BATCH):
            batch = [study.ask() for _ in range(BATCH)]
            settings = [{k: own.at(t.suggest_float(k, 0, 1)) for k, own in ranges} for t in batch]
            self._guide(found := self._price(*settings))
            for asked, trial in zip(batch, found, strict=True):
                # TPE uses only the order: those that fit by privacy, then the rest by their price.
                fits, merit = self._merit(trial)
                study.tell(asked, merit if fits else merit - 1e6)

    def _is_idle(self, key: str, chosen: _Trial) -> bool:
        """Tell whether neither price nor privacy moved between this parameter's far settings."""
        own = self.ranges[key]
        if len(self.ranges) == 1:
            ordered = sorted(self.tried.values(), key=lambda trial: trial.values[key])
            return len(ordered) > 1 and self._are_alike(ordered[0], ordered[-1])
        far = own.at(own.position(chosen.values[key]) < 0.5)
        return self._are_alike(chosen, *self._price(chosen.values | {key: far}))

    def _are_alike(self, one: _Trial, other: _Trial, *, in_price: bool = True) -> bool:
        if in_price and abs(one.price - other.price) > 2 * self.error:
            return False
        self._guide([one, other])
        if one.score is None or other.score is None:
            return False
        return math.isclose(one.score, other.score, rel_tol=SAME_SCORE)

    def _fits(self, trial: _Trial) -> bool:
        return trial.accuracy is not None and trial.estimate <= self.budget + self._slack

    def _is_close(self, trial: _Trial, share: float = 1) -> bool:
        """With many images, a tenth of the budget is near enough from below."""
        over = (trial.estimate - self.aim) / share
        return -max(self._slack, self.budget / 10) <= over <= self._slack

    def _privacy(self, trial: _Trial) -> float:
        """A setting that diverged hides everything. One without a score earns nothing."""
        if trial.score is None:
            return math.inf if trial.accuracy is None else -math.inf
        return self.trials.ranking.privacy(trial.score)

    def _try(self, line: _Line, *positions: float) -> list[float]:
        """Price these settings, and return where they lie."""
        found = {line.position(t.values): t for t in self._price(*map(line.at, positions))}
        line.trials |= found
        return list(found)

    def _price(self, *settings: Values) -> list[_Trial]:
        undefended, found = self.trials.prices(settings)
        self.error = price_error(self.budget, undefended.images)
        if not self.trials.train:
            # Images that happen to be robust push a setting further than frail ones hold it back.
            self.aim = self.budget - min(self.budget / 2, 100 / undefended.images)
        for values, one in zip(settings, found, strict=True):
            price = round(100 * (undefended.accuracy - one.accuracy), 9) if one else 100.0
            trial = _Trial(values, one.accuracy if one else None, price, price)
            self.tried.setdefault(tuple(values.values()), trial)
        return [self.tried[tuple(values.values())] for values in settings]

    def _guide(self, trials: Iterable[_Trial]) -> None:
        due = [trial for trial in trials if trial.score is None and trial.accuracy is not None]
        for trial, score in zip(due, self.trials.scores([t.values for t in due]), strict=True):
            trial.score = score

"""Made-up defenses whose true price is known, behind the interface that a search asks."""

import math
from types import SimpleNamespace

import numpy as np

from arena.engine.planning.searching import SettingSearch
from arena.plugins.ranges import Range
from arena.tracks.activations.tuning_trial import Priced

DECLARED = Range(0.1, 100, whole=False, ordered=True, is_open=True)


class Simulated:
    """Each image is lost from some strength on, so that all trials share the images' luck.

    The price is 3 points at strength `edge`, and grows as its `power`. Other answers change
    both ways by chance, and a training adds `luck` points of its own.
    """

    budget, guide = 3.0, SimpleNamespace(name="simulated")
    ranking = SimpleNamespace(privacy=float)

    def __init__(self, seed, train=False, images=500, luck=0.0, own=DECLARED):
        dice = np.random.default_rng(seed)
        self.seed, self.train, self.images, self.luck = seed, train, images, luck
        self.ranges = {"a": own}
        self.edge = own.at(dice.uniform(0.2, 0.8))
        self.power = dice.uniform(0.8, 3)
        self.frailty = dice.random(images)
        self.priced, self.guided = set(), set()

    def _dice(self, a, what):
        return np.random.default_rng([self.seed, what, abs(hash(a))])

    def curve(self, a):
        """It is no logistic curve, so that the search's model is as wrong as it is in life."""
        return 85 * -math.expm1(math.log1p(-3 / 85) * (a / self.edge) ** self.power)

    def true_price(self, a):
        return self.curve(a) + self.luck * self._dice(a, 0).normal()

    def measured(self, a):
        lost = (self.frailty < self.curve(a) / 100).sum()
        churn = self._dice(a, 1).binomial(self.images, 0.005 if self.train else 0.002, 2)
        return 100 * (lost + churn[0] - churn[1]) / self.images + self.true_price(a) - self.curve(a)

    def privacy(self, a):
        return a**0.7 * math.exp(0.05 * self._dice(a, 2).normal())

    def allow(self, values):
        return True

    def prices(self, settings):
        self.priced |= {values["a"] for values in settings}
        found = [Priced(0.95 - self.measured(v["a"]) / 100, self.images) for v in settings]
        return Priced(0.95, self.images), found

    def scores(self, settings):
        self.guided |= {values["a"] for values in settings}
        return [self.privacy(values["a"]) for values in settings]


def bisected(defense):
    """Bisection keeps the strongest setting that happened to fit."""
    own, low, high = defense.ranges["a"], 0, 1
    for _ in range(6 if defense.train else 8):
        middle = (low + high) / 2
        fits = defense.measured(own.at(middle)) <= defense.budget
        low, high = (middle, high) if fits else (low, middle)
    return own.at(low)


def overspent(searches, **options):
    """Return the true prices beyond the budget, of the curve and of bisection, and the trials."""
    found = []
    for seed in range(searches):
        defense = Simulated(seed, **options)
        search = SettingSearch(defense).run()
        prices = (defense.true_price(a) - 3 for a in (search.chosen["a"], bisected(defense)))
        found.append([*prices, len(defense.priced), len(defense.guided)])
    return np.array(found).T


if __name__ == "__main__":
    trained = [(True, 500, 0.5), (True, 500, 1.2), (True, 5000, 0.3)]
    for train, images, luck in [(False, 500, 0), (False, 5000, 0), *trained]:
        *prices, trials, _ = overspent(200, train=train, images=images, luck=luck)
        shown = [f"{own.mean():+.2f} ± {own.std():.2f}" for own in prices]
        print(images, luck, *shown, f"{trials.mean():.1f}", sep=" | ")

"""Made-up boards, on which each attack's error falls as a power of its budget towards a floor."""

import itertools

import numpy as np

from arena.engine.planning.rivalry import HeldOutResult, open_entries
from arena.ranking.comparison import NEGLIGIBLE_GAIN, Contender, compare
from arena.ranking.standings import lowered
from arena.store.tracks import Column
from arena.tracks.activations.doubling import HORIZON, extrapolated

ERROR = Column(name="error", private="higher", digits=7)
ENTRIES = 7


def verdicts(errors, gains):
    floors = map(lowered, errors, gains)
    own = [Contender(privacies={0: e}, floor=f) for e, f in zip(errors, floors, strict=True)]
    return compare(ERROR, own).surely_better


def played(seed, most, span):
    """Play one board with the planner's rule, and compare it with spending all the budget.

    The entries' errors lie within a factor of `span`.
    """
    dice, levels = np.random.default_rng(seed), np.arange(most + HORIZON + 1)
    first, floor, power = dice.uniform([0, 0, 0.3], [np.log(span), 1, 0.9], (ENTRIES, 3)).T[
        ..., None
    ]
    true = np.exp(first) * (floor + (1 - floor) * 2.0 ** (-power * levels)) / 1000
    # The held-out images have a luck of their own, and so has each budget's run.
    held_out = true * np.exp(dice.normal(0, 0.05, (ENTRIES, 1)) + dice.normal(0, 0.03, true.shape))

    def expected(reached):
        curves = zip(held_out, reached, strict=True)
        return np.array([extrapolated(own[: level + 1].tolist()) for own, level in curves])

    reached, everyone = np.ones(ENTRIES, int), np.arange(ENTRIES)
    while True:
        gains = expected(reached)
        results = [
            HeldOutResult(i, ("", None), 0, held_out[i, : reached[i] + 1].min(), gains[i], None)
            for i in everyone
        ]
        more = np.isin(everyone, list(open_entries(ERROR, results)))
        if not (more := more & (reached < most) & (gains > NEGLIGIBLE_GAIN)).any():
            break
        reached += more
    early = verdicts(true[everyone, reached], gains)
    whole = verdicts(true[:, most], expected([most] * ENTRIES))
    unaware = verdicts(true[:, 0], np.zeros(ENTRIES))
    is_reversed = true[:, -1, None] < true[:, -1]
    return {
        "effort": (2.0**reached).mean() / 2**most,
        "changed": (early.sum(0) != whole.sum(0)).mean(),
        "claims": early.sum(),
        "wrong": (early & is_reversed).sum(),
        "claims without doubling": unaware.sum(),
        "wrong without doubling": (unaware & is_reversed).sum(),
    }


def on_average(boards, most, span):
    found = [played(seed, most, span) for seed in range(boards)]
    return {name: np.mean([one[name] for one in found]) for name in found[0]}


if __name__ == "__main__":
    for most, span in itertools.product((2, 5), (30, 1000)):
        print(most, span, *(f"{k} {v:.3f}" for k, v in on_average(300, most, span).items()))

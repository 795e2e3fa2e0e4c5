"""A search is checked on made-up defenses, whose true prices are known."""

import math
from dataclasses import replace

import pytest
from simulated_search import DECLARED, Simulated, overspent

from arena.engine.planning.searching import SettingSearch
from arena.plugins.ranges import Range

EXACT = 10**8


class Exact(Simulated):
    def __init__(self, price, privacy=math.sqrt, most=math.inf, **options):
        super().__init__(0, **options)
        self.images, self.measured, self.privacy = EXACT, price, privacy
        self.allow = lambda values: values["a"] < most


def test_about_four_trainings_give_a_price_with_no_bias_and_less_scatter_than_bisection():
    curve, bisection, trainings, _ = overspent(120, train=True, luck=1.0)
    assert abs(curve.mean()) < 0.3 and bisection.mean() < -0.5
    assert curve.std() < 0.95 * bisection.std()
    assert trainings.mean() < 4.3


def test_without_training_the_price_has_no_bias_and_few_settings_meet_the_guide():
    curve, bisection, trials, guided = overspent(50)
    assert abs(curve.mean()) < 0.25 and curve.std() < bisection.std()
    assert guided.mean() < trials.mean() / 2


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "price", [lambda a: a, lambda a: (a / 30) ** 4, lambda a: 2.2 + a / 2, lambda a: 6 * a**0.5]
)
def test_an_exact_price_lands_just_within_the_budget(price, train):
    search = SettingSearch(Exact(lambda a: min(85, price(a)), train=train)).run()
    assert (2.6 < search.points_lost < 3.01, search.flags) == (True, [])


@pytest.mark.parametrize("train", [False, True])
def test_a_cliff_is_approached_from_below(train):
    search = SettingSearch(Exact(lambda a: 0.5 if a < 7 else 80, train=train)).run()
    assert (5.5 if train else 6.8) < search.chosen["a"] < 7


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(("start", "stop", "chosen"), [(1, 100, 12), (64, 1, 4), (0, 6, 2)])
def test_a_whole_number_is_the_last_that_fits(start, stop, chosen, train):
    own = Range(start, stop, whole=True, ordered=True)
    ratio = lambda a: (a / chosen) ** (1 if start < stop else -1)  # noqa: E731
    defense = Exact(lambda a: min(85, 2.5 * ratio(a) ** 3), ratio, own=own, train=train)
    assert SettingSearch(defense).run().chosen == {"a": chosen}


@pytest.mark.parametrize("price", [lambda a: a / 20, lambda a: 0])
def test_where_more_strength_is_less_private_the_peak_is_chosen(price):
    search = SettingSearch(Exact(price, lambda a: 1 / (1 + math.log(a / 1.5) ** 2))).run()
    assert 1.1 < search.chosen["a"] < 2
    (chosen,) = (point for point in search.points if point.parameters == search.chosen)
    assert chosen.score == max(point.score or 0 for point in search.points)
    assert search.flags == []


def test_no_training_that_was_tried_beats_the_chosen_one_on_both_counts():
    search = SettingSearch(Exact(lambda a: a / 20, lambda a: 1 / a, train=True)).run()
    assert search.chosen["a"] == min(point.parameters["a"] for point in search.points)


@pytest.mark.parametrize("train", [False, True])
def test_a_declared_range_is_left_as_far_as_the_plugin_allows_and_a_typed_one_is_kept(train):
    def search(**options):
        found = SettingSearch(Exact(lambda a: a / 200, train=train, **options)).run()
        return found.chosen["a"], found.flags

    assert search() == (pytest.approx(570, abs=31), [])
    assert search(most=250) == (pytest.approx(249, abs=0.9), ["all_fits"])
    assert search(own=replace(DECLARED, is_open=False)) == (100, ["all_fits"])


def test_a_falling_range_goes_on_towards_zero_and_never_past_it():
    own = Range(1, 0.5, whole=False, ordered=True, is_open=True)
    search = SettingSearch(Exact(lambda a: min(85, 0.03 / a), lambda a: 1 / a, own=own)).run()
    assert 0.01 <= search.chosen["a"] < 0.0105


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(("price", "limit"), [(1, "all_fits"), (9, "nothing_fits")])
def test_a_parameter_without_effect_is_named(price, limit, train):
    defense = Exact(lambda a: price, lambda a: 1.0, train=train)
    search = SettingSearch(defense).run()
    assert search.idle == ["a"]
    assert search.flags == ["no_effect", limit]
    assert not train or len(defense.priced) <= 4

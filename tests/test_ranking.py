import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from arena.leaderboards.tables.listing import board_table
from arena.leaderboards.tables.wording import notes
from arena.ranking.comparison import TYPICAL_SEEDS, student
from arena.ranking.statistics import half_width
from arena.store.records import Search
from support import info, match, ranked, rows


def board(matches):
    return {row["defense"]: row for row in ranked(matches)[0].rows}


def ranks(matches):
    return {name: row["rank"] for name, row in board(matches).items()}


@st.composite
def tournaments(draw):
    defenses = ["none", *"abc"[: draw(st.integers(1, 3))]]
    errors = st.sampled_from([0.001, 0.01, 0.011, 0.03, 0.2]) | st.floats(0.001, 0.1)
    informative = st.floats(0.001, 0.05)
    seeds, matches = draw(st.integers(1, 3)), []
    for defense in defenses:
        for seed in range(seeds):
            accuracy = draw(st.sampled_from([0.9, 0.89, 0.8]))
            matches.append(match(defense, "x", draw(informative), accuracy, seed))
            matches += [match(defense, a, draw(errors), accuracy, seed) for a in ("y", "z")]
    return matches


@given(tournaments(), st.randoms())
def test_the_order_of_arrival_changes_nothing(matches, random):
    shuffled = random.sample(matches, len(matches))
    arrived = [replace(m, played=float(time)) for time, m in enumerate(shuffled)]
    assert ranked(arrived)[0].rows == ranked(matches)[0].rows


@given(tournaments())
def test_adding_an_attack_never_makes_a_defense_look_more_private(matches):
    fewer, all_ = board([m for m in matches if m.attack != "z@attack"]), board(matches)
    assert all(all_[name]["mse"] <= row["mse"] for name, row in fewer.items())


@given(tournaments(), st.data(), st.sampled_from(["failed", "pending", "missing"]))
def test_a_failed_match_never_helps(matches, data, fate):
    lost = data.draw(st.sampled_from(matches))
    rest = [m for m in matches if m is not lost]
    if fate != "missing":
        rest.append(replace(lost, status=fate, scores={}))
    before, after = board(matches), board(rest)
    row = after.pop(lost.defense)
    assert (row["status"], row["rank"], row["mse"], row["pareto"]) == (
        "incomplete",
        None,
        None,
        False,
    )
    for name, other in after.items():
        assert other["mse"] == before[name]["mse"]
        # It may have been the one attack that was shown to work on the undefended model.
        doubtful = ["unmeasured"] * (lost.defense == "none")
        assert other["status"] in [before[name]["status"], *doubtful]


@given(tournaments())
def test_the_front_is_exactly_the_undominated(matches):
    points = {name: (r["accuracy"], min(r["mse"], 0.06)) for name, r in board(matches).items()}
    for name, row in board(matches).items():
        a, p = points[name]
        beaten = any(b >= a and q >= p and (b, q) != (a, p) for b, q in points.values())
        assert row["pareto"] != beaten


def test_the_strongest_attack_sets_the_score():
    row = board([match("none", "x", 0.03), match("none", "y", 0.002)])["none"]
    assert (row["attack"], row["mse"]) == ("y", 0.002)


def test_entries_over_the_budget_follow_and_exactly_the_budget_is_within():
    matches = [
        match("none", mse=0.001),
        match("edge", accuracy=0.87),
        match("over", "l0", 0.05, 0.869),
    ]
    assert ranks(matches) == {"edge": 1, "none": 2, "over": 3}
    assert board(matches)["over"]["status"] == "over_budget"


def test_nothing_is_ranked_without_the_undefended_accuracy():
    assert ranks([match("none", status="failed"), match("a")]) == {"none": None, "a": None}


def test_confusing_the_attack_earns_no_more_than_the_guess():
    matches = [match("none"), match("a", mse=0.07), match("b", mse=0.5)]
    assert ranks(matches) == {"a": 1, "b": 1, "none": 3}
    assert board(matches)["b"]["flags"] == ["unbroken"]


def test_an_attack_that_fails_on_the_undefended_model_is_named():
    (shown,) = ranked([match("none", "weak", 0.08), match("none", "strong")])
    assert (shown.uninformative, shown.rows[0]["rank"]) == (["weak"], 1)
    assert any("Uninformative" in note and "weak" in note for note in notes(shown))
    assert any("Single seed" in note for note in notes(shown))


@pytest.mark.parametrize(
    ("changes", "why"), [({"mse": 0.08}, "even on"), ({"flags": ["naive"]}, "ignore")]
)
def test_a_row_that_cannot_be_judged_has_its_scores_and_no_rank(changes, why):
    for row in board([match("none", **changes), match("a", **changes)]).values():
        assert (row["status"], row["rank"], row["pareto"]) == ("unmeasured", None, False)
        assert why in row["reason"]
        assert row["mse"] == changes.get("mse", 0.01)


def over_seeds(**errors):
    return [match(d, mse=e, seed=s) for d, own in errors.items() for s, e in enumerate(own)]


def test_a_rank_is_one_plus_the_entries_that_are_surely_better():
    matches = over_seeds(none=[0.001], a=[0.030], between=[0.024], b=[0.019])
    assert ranks(matches) == {"a": 1, "between": 1, "b": 2, "none": 4}
    assert [row["tied"] for row in board(matches).values()] == [True, True, False, False]


def test_pairing_by_seed_finds_a_difference_that_the_seeds_own_spread_hides():
    seeds = [0.01, 0.02, 0.03, 0.04]
    paired = over_seeds(none=[0.001] * 4, a=[1.3 * error for error in seeds], b=seeds)
    assert ranks(paired) == {"a": 1, "b": 2, "none": 3}
    crossed = over_seeds(none=[0.001] * 4, a=[1.3 * error for error in seeds], b=seeds[::-1])
    assert ranks(crossed) == {"a": 1, "b": 1, "none": 3}


def test_pairing_by_image_tells_a_steady_difference_from_a_chance_one():
    swing = [0.02 * (-1) ** group for group in range(16)]

    def played(sign):
        a = match("a", mse=0.030, samples=[0.030 + own for own in swing], training="one")
        b = match("b", mse=0.024, samples=[0.024 + sign * own for own in swing], training="one")
        return [match("none", mse=0.001), a, b]

    assert (ranks(played(1))["b"], ranks(played(-1))["b"]) == (2, 1)


def test_recovered_follows_the_rows_score_when_a_seed_does_worse_than_a_guess():
    errors = {"none": (0.006, 0.006), "a": (0.03, 0.09), "b": (0.054, 0.054)}
    played = [match(name, mse=e, seed=s) for name in errors for s, e in enumerate(errors[name])]
    shares = {row["defense"]: row["recovered"] for row in ranked(played)[0].rows}
    assert shares == pytest.approx({"none": 0.9, "a": 0, "b": 0.1})


def test_scores_that_print_alike_tie_however_many_seeds_agree():
    errors = {"a": [0.00104] * 200, "b": [0.001] * 200, "none": [0.00002] * 200}
    (shown,) = ranked(over_seeds(**errors))
    assert [row["rank"] for row in shown.rows] == [1, 1, 3]
    assert "0.000020" in " ".join(board_table(shown).cells[2])


def test_nearly_equal_noise_ties_and_later_entries_play_the_boards_seeds(arena):
    arena.play(["laplace(scale=0.300)"], seeds=2, accuracy_budget=100)
    shown = rows(arena.play(["laplace(scale=0.301)"], accuracy_budget=100))
    assert shown["laplace(scale=0.3)"]["rank"] == shown["laplace(scale=0.301)"]["rank"]
    assert {row["seeds"] for row in shown.values()} == {2}
    shown = rows(arena.play(["dropout"], seeds=1, accuracy_budget=100))
    assert [shown[name]["seeds"] for name in ("none", "dropout")] == [2, 1]


def test_two_entries_are_compared_on_the_seeds_that_both_have_played():
    matches = over_seeds(none=[0.001] * 3, a=[0.01, 0.04, 0.04], late=[0.01])
    assert ranks(matches) == {"a": 1, "late": 1, "none": 3}
    assert (board(matches)["a"]["seeds"], board(matches)["a"]["mse"]) == (3, pytest.approx(0.03))


def separated(ratio, seeds, spread=0.1, pairs=150):
    """The share of simulated pairs, one of which errs `ratio` times as much, that get two ranks."""
    random, found = np.random.default_rng(seeds), 0

    def played(name, error):
        images = random.normal(0, 0.1, 16)
        for seed in range(seeds):
            samples = error * (random.lognormal(0, spread) + images)
            yield match(name, mse=samples.mean(), seed=seed, samples=samples.tolist())

    for _ in range(pairs):
        (shown,) = ranked([*played("none", 0.01), *played("a", 0.01 * ratio)])
        found += not shown.rows[0]["tied"]
    return found / pairs


@pytest.mark.parametrize(("seeds", "ratio"), [(1, 2.0), (3, 1.5)])
def test_equal_entries_are_seldom_separated_and_real_differences_are_found(seeds, ratio):
    assert separated(1.0, seeds) < 0.08
    assert separated(ratio, seeds) > 0.85


@given(st.lists(st.integers(0, 50).map(float), min_size=2, max_size=6, unique=True))
def test_statistics_equal_scipys(a):
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert half_width(a) == pytest.approx((high - low) / 2)
    freedom = TYPICAL_SEEDS + a[0]
    assert student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=0.004)


def test_a_tuned_row_is_over_budget_only_if_the_test_images_surely_say_so():
    search = Search(
        guide="activations", chosen={}, budget=3.0, points_lost=3.0, limit=None, points=[]
    )
    described = info(test_images=5000, image_counts={"validation": 5000})
    tuned = [match(name, accuracy=a, search=search) for name, a in (("near", 0.865), ("far", 0.84))]
    found = {row["defense"]: row for row in ranked([match("none"), *tuned], described)[0].rows}
    assert [found[name]["status"] for name in ("near", "far")] == ["ranked", "over_budget"]
    assert "loses 6.0 points" in found["far"]["reason"]


def test_class_scores_rank_low_first_and_tie_within_sampling_error():
    def played(defense, share, retrieval=0.1):
        scores = {"accuracy": 0.9, "recognition": share}
        scores |= {"prior_only_recognition": 0.0, "public_retrieval_recognition": retrieval}
        return match(defense, track="classes", scores=scores)

    # "masked" stops the search, but merely choosing public images still exposes it.
    matches = [
        played("none", 0.97),
        played("near", 0.95),
        played("good", 0.15),
        played("masked", 0, 0.7),
    ]
    assert ranks(matches) == {"good": 1, "masked": 2, "near": 3, "none": 3}


def test_a_new_version_replaces_all_of_the_old_ones_matches():
    old = [match(d, a, 0.05) for d in ("none", "hers") for a in "xy"]
    new = match("hers@edited", "x", 0.002, played=1.0)
    assert board([*old, new])["hers"]["status"] == "incomplete"
    both = [*old, new, replace(new, attack=old[1].attack)]
    assert board(both)["hers"]["mse"] == 0.002


def test_a_label_only_attack_must_do_better_to_be_named():
    scores = {"accuracy": 0.9, "recognition": 0.5}
    played = [
        match("none", attack, track="classes", scores=scores, flags=flags)
        for attack, flags in (("a", ["labels_only"]), ("b", []))
    ]
    row = board(played)["none"]
    assert (row["attack"], row["flags"]) == ("b", [])


def test_a_single_seed_needs_no_scipy(monkeypatch):
    for name in ("scipy", "scipy.special", "scipy.stats"):
        monkeypatch.setitem(sys.modules, name, None)
    (shown,) = ranked([match("none"), match("a", mse=0.02)])
    assert [cells[:2] for cells in board_table(shown).cells] == [["1", "a"], ["2", "none"]]


def test_the_compute_budget_holds_while_the_undefended_model_lacks_a_seed():
    def costing(name, client):
        played = match(name)
        return replace(played, scores=played.scores | {"client_macs": client, "server_macs": 100})

    played = [costing("none", 10), match("none", seed=1, status="pending"), costing("heavy", 90)]
    heavy = ranked(played, info(compute_budget=0.5))[0].rows[0]
    assert (heavy["defense"], heavy["status"]) == ("heavy", "over_budget")

import sys
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from arena.leaderboards.tables.listing import board_table
from arena.leaderboards.tables.wording import notes
from arena.ranking.statistics import half_width, seeds_tell_apart
from support import match, ranked


def board(matches):
    return {row["defense"]: row for row in ranked(matches)[0].rows}


def ranks(matches):
    return {name: row["rank"] for name, row in board(matches).items()}


@st.composite
def tournaments(draw):
    defenses = ["none", *"abc"[: draw(st.integers(1, 3))]]
    errors = st.sampled_from([0.001, 0.01, 0.011, 0.03, 0.2]) | st.floats(0.001, 0.1)
    seeds, matches = draw(st.integers(1, 3)), []
    for defense in defenses:
        for seed in range(seeds):
            accuracy = draw(st.sampled_from([0.9, 0.89, 0.8]))
            matches += [match(defense, a, draw(errors), accuracy, seed) for a in ("x", "y", "z")]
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
        assert (other["status"], other["mse"]) == (before[name]["status"], before[name]["mse"])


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


def test_an_attack_that_fails_on_the_undefended_model_is_flagged():
    (shown,) = ranked([match("none", "weak", 0.08), match("none", "strong")])
    assert shown.uninformative == ["weak"]
    assert any("Uninformative" in note and "weak" in note for note in notes(shown))
    assert any("Single seed" in note for note in notes(shown))


def test_entries_that_the_seeds_cannot_tell_apart_are_tied():
    errors = {
        "none": [0.0010, 0.0011, 0.0012],
        "a": [0.020, 0.026, 0.023],
        "b": [0.019, 0.025, 0.021],
    }
    matches = [match(d, mse=e, seed=s) for d, own in errors.items() for s, e in enumerate(own)]
    assert ranks(matches) == {"a": 1, "b": 1, "none": 3}
    assert [row["tied"] for row in board(matches).values()] == [True, True, False]
    assert not any("Despite" in line for line in notes(ranked(matches)[0]))


def test_entries_that_are_too_close_but_fall_in_different_ranks_are_named():
    errors = {"a": [0.030, 0.031, 0.032], "wide": [0.019, 0.026, 0.033], "b": [0.020, 0.021, 0.022]}
    errors["none"] = [0.00010, 0.00011, 0.00012]
    matches = [match(d, mse=e, seed=s) for d, own in errors.items() for s, e in enumerate(own)]
    assert ranks(matches) == {"a": 1, "wide": 1, "b": 3, "none": 4}
    assert any(line.endswith("cannot tell wide from b.") for line in notes(ranked(matches)[0]))


def test_an_unsteady_entry_does_not_tie_two_that_differ():
    errors = {"wide": [0.005, 0.014, 0.023], "a": [0.012, 0.013, 0.014], "b": [0.003, 0.004, 0.005]}
    errors["none"] = [0.00010, 0.00011, 0.00012]
    matches = [match(d, mse=e, seed=s) for d, own in errors.items() for s, e in enumerate(own)]
    assert ranks(matches) == {"wide": 1, "a": 1, "b": 3, "none": 4}


@given(tournaments())
def test_no_two_entries_of_a_tie_can_be_told_apart(matches):
    (played,) = ranked(matches)
    ranked_errors = [
        (row["rank"], standing.result.credited)
        for standing, row in zip(played.standings, played.rows, strict=True)
    ]
    for (rank, a), (other, b) in combinations(ranked_errors, 2):
        alike = fmean(a) == pytest.approx(fmean(b), rel=2e-4) or not seeds_tell_apart(a, b)
        assert rank != other or alike


samples = st.lists(st.integers(0, 50).map(float), min_size=2, max_size=6, unique=True)


@given(samples, samples)
def test_statistics_equal_scipys(a, b):
    assert seeds_tell_apart(a, b) == (stats.ttest_ind(a, b, equal_var=False).pvalue < 0.05)
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert half_width(a) == pytest.approx((high - low) / 2)


def test_class_scores_rank_low_first_and_tie_within_sampling_error():
    def played(defense, share, retrieval=0.1):
        scores = {"accuracy": 0.9, "recognition": share}
        scores |= {"prior_only_recognition": 0.0, "public_retrieval_recognition": retrieval}
        return match(defense, track="classes", scores=scores)

    # "masked" stops the search, but merely choosing public images still exposes it.
    matches = [
        played("none", 0.97),
        played("near", 0.95),
        played("good", 0.3),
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

"""A search finds the strongest setting within the budget, on validation images alone."""

import functools
import itertools
import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arena import Defense, InputError, check, register, require, results
from arena.cli.main import main
from arena.defenses.advnoise import AdversarialNoise
from arena.engine.stages.stage import StageInputs
from arena.errors import Diverged
from arena.leaderboards.pages.report import Report
from arena.leaderboards.tables.listing import board_table
from arena.plugins.entrants import resolve, with_values
from arena.plugins.ranges import Range, declared
from arena.plugins.registry import built_in
from arena.ranking.boards import boards_of
from arena.store.records import Search
from arena.tracks.activations.tuning_trial import Guided, GuideTrial, Priced, PriceTrial
from support import SilentPublisher, info, last_planned_group, match, matches_of, ranked, rows


@dataclass
class Dial(Defense):
    """Costs `a` × `b` × `notch` / `ease` points, and hides more the larger `a` is."""

    a: float = 1.0
    b: float = 1.0
    notch: int = 1
    ease: float = 1.0
    breaks_at: float = math.inf
    diverges_at: float = math.inf
    tunable = {"a": (0.01, 100.0), "b": (0.1, 10.0)}

    def release(self, z, x):
        assert self.a < self.breaks_at, "it broke"
        return z * (1 if self.a < self.diverges_at else math.nan)


@pytest.fixture
def arena(arena):
    """By plain MSE, even a token attack clearly beats the guess, so that rows are ranked."""
    arena.prepare = functools.partial(arena.prepare, activations__rank_by="mse")
    return arena


@pytest.fixture
def dial(monkeypatch):
    """Trials whose figures follow from the setting, so that the right choice is known."""

    def setting(trial):
        (part,) = trial.parts or [Dial(a=0)]
        if not part.release(torch.ones(()), None).isfinite():
            raise Diverged("too strong")
        return part

    def price(trial, inputs):
        part = setting(trial)
        return Priced(0.9 - min(80, part.a * part.b * part.notch / part.ease) / 100, 10**8), None

    def guide(trial, inputs):
        part = setting(trial)
        return Guided(part.a * part.notch / part.ease), None

    register("dial")(Dial)
    monkeypatch.setattr(PriceTrial, "run", price)
    monkeypatch.setattr(GuideTrial, "run", guide)


def tuned(arena, spec, **settings):
    summary = arena.play([spec], **settings)
    (found,) = (m for m in matches_of(summary) if m.defense == spec and m.seed == 0)
    return summary, rows(summary)[spec], found.search


@pytest.mark.parametrize(
    ("spec", "key", "least", "most"),
    [
        ("dial(a=tune)", "a", 2.85, 3),
        ("dial(a=tune(5, 0))", "a", 2.9, 3),
        ("dial(ease=tune(0.01, 10))", "ease", 1 / 3, 0.35),
        ("dial(a=0.25, notch=tune(1, 100))", "notch", 12, 12),
    ],
)
def test_one_strength_lands_just_within_the_budget(arena, dial, spec, key, least, most):
    summary, row, search = tuned(arena, spec)
    assert least <= row["parameters"][key] <= most
    assert type(row["parameters"][key]) is type(getattr(Dial, key))
    assert (row["status"], search.limit, len(search.points) <= 10) == ("ranked", None, True)
    assert 2.8 < row["validation_points_lost"] <= 3
    assert f"{key} {row['parameters'][key]:g}" in board_table(boards_of(summary.played)[0]).cells[0]


def test_a_rerun_runs_nothing_and_a_dry_run_bounds_the_stages(arena, dial):
    plan = arena.prepare(["dial(a=tune)"]).plan
    bound = len(plan.stages) + plan.most_to_come
    summary, row, _ = tuned(arena, "dial(a=tune)")
    assert len(plan.stages) < summary.run <= bound
    again, same, _ = tuned(arena, "dial(a=tune)")
    assert (again.run, again.cached, same) == (0, summary.run, row)
    assert main(["store", "--prune", "--out", str(arena.out)]) == 0
    assert arena.to_run(["dial(a=tune)"]) == []
    assert rows(arena.play(accuracy_budget=1))["dial(a=tune)"]["status"] == "stale"
    assert 0.9 < tuned(arena, "dial(a=tune)", accuracy_budget=1)[1]["parameters"]["a"] <= 1


@pytest.mark.parametrize(
    ("spec", "chosen", "flag", "status"),
    [
        ("dial(a=tune(4, 9))", 4, "nothing_fits", "over_budget"),
        ("dial(a=tune(0, 2))", 2, "all_fits", "ranked"),
        ("dial(ease=tune(2, 3))", 2, "all_fits", "ranked"),
        ("dial(ease=tune(0.1, 0.2))", 0.2, "nothing_fits", "over_budget"),
        ("dial(a=tune(0, 2), b=tune(0.5, 1))", 2, "all_fits", "ranked"),
    ],
)
def test_a_range_that_misses_the_edge_says_so(arena, dial, spec, chosen, flag, status):
    _, row, search = tuned(arena, spec)
    assert (next(iter(search.chosen.values())), row["status"]) == (chosen, status)
    assert flag in row["flags"]


def test_a_setting_that_diverges_is_too_strong_but_one_that_breaks_fails(arena, dial):
    summary, row, search = tuned(arena, "dial(a=tune, diverges_at=0.5)")
    assert (summary.failed, 0.47 < row["parameters"]["a"] < 0.5) == (0, True)
    assert any(point.accuracy is None for point in search.points)
    assert arena.to_run(["dial(a=tune, diverges_at=0.5)"]) == []
    summary, row, _ = tuned(arena, "dial(a=tune, breaks_at=2.0)")
    assert summary.failed > 0
    assert (row["rank"], "it broke" in row["reason"]) == (None, True)
    assert tuned(arena, "dial(a=tune, diverges_at=0.0)")[0].failed > 0


def test_a_setting_that_breaks_beyond_the_declared_range_is_only_too_strong(arena, dial):
    summary, row, _ = tuned(arena, "dial(a=tune, ease=1000.0, breaks_at=500.0)")
    assert (summary.failed, row["status"]) == (0, "ranked")
    assert 450 < row["parameters"]["a"] < 500


def test_a_row_and_its_table_say_that_a_parameter_has_no_effect(arena, dial):
    summary, row, search = tuned(arena, "dial(a=tune, breaks_at=tune(200, 900))")
    assert (search.idle, "no_effect" in row["flags"]) == (["breaks_at"], True)
    assert any("no_effect" in note for note in board_table(boards_of(summary.played)[0]).notes)


@pytest.mark.parametrize("hook", ["release", "loss"])
def test_the_check_finds_a_declared_strength_that_does_nothing(hook):
    hooks = {
        "release": lambda self, z, x: z + torch.randn_like(z),
        "loss": lambda self, step: self.weight * (step.z.mean() - 1e3).relu(),
    }
    fields = {"__annotations__": {"weight": float}, "weight": 1.0, "tunable": {"weight": (0.1, 9)}}
    with pytest.raises(AssertionError, match=r"weight does nothing\. At 0\.1 and at 9"):
        check(dataclass(type("Deaf", (Defense,), fields | {hook: hooks[hook]}))())


def test_a_surrogate_is_fitted_once_for_a_whole_search_and_is_the_victims_own(arena, monkeypatch):
    fits, fit = [], AdversarialNoise.fit
    monkeypatch.setattr(AdversarialNoise, "fit", lambda *own: fits.append(1) or fit(*own))
    tournament = arena.prepare(["advnoise(epsilon=tune(0.1, 1))"])
    tournament.play(serial=True)
    assert len(fits) <= 4  # The others are the chosen victim's, its replica's and the attacker's.
    planned = last_planned_group(tournament)
    inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
    trial = next(one for one in planned.tuning_trials if one.release.key == planned.release.key)
    sent = trial.victim(inputs).send(planned.release.victims(inputs).floats())
    torch.testing.assert_close(sent, inputs.tensors(planned.release)["activations"])


def test_a_value_refused_midway_fails_its_row_and_no_other(arena, dial):
    @register("picky")
    @dataclass
    class Picky(Dial):
        def __post_init__(self):
            require(not 1.5 < self.a < 9, "not that one")

    summary = arena.play(["picky(a=tune)", "laplace"])
    board = rows(summary)
    assert (summary.failed, "not that one" in board["picky(a=tune)"]["reason"]) == (1, True)
    assert board["laplace"]["rank"]


def test_a_parameter_called_tunable_declares_nothing():
    older = dataclass(type("Older", (Defense,), {"__annotations__": {"tunable": bool}}))
    assert declared(older) == {}


def test_a_row_tuned_for_another_budget_holds_no_other_to_its_seeds():
    search = Search(guide="", chosen={"a": 1}, budget=9.0, points_lost=2.0, limit=None, points=[])
    played = [match("none", seed=seed) for seed in range(3)] + [match("old", search=search)]
    assert [(row["status"], row["seeds"]) for row in ranked(played)[0].rows] == [
        ("ranked", 3),
        ("stale", 1),
    ]


def test_several_parameters_find_more_than_one_alone_and_replay_alike(arena, dial):
    summary, row, search = tuned(arena, "dial(a=tune, b=tune)")
    assert row["parameters"]["a"] * row["parameters"]["b"] <= 3
    fitting = [point.score or 0 for point in search.points if point.accuracy >= 0.87]
    assert row["parameters"]["a"] == max(fitting) > 3
    assert tuned(arena, "dial(a=tune, b=tune)")[0].run == 0
    assert (
        b"Every setting that was tried" in Report(boards_of(summary.played)).files()["report.html"]
    )


def test_no_choice_rests_on_the_test_images_or_the_scored_ones(arena, tmp_path):
    def choose(spoil):
        arena.out = tmp_path / str(spoil)
        settings = {"training__epochs": 6, "data__validation": 0.15, "accuracy_budget": 10}
        tournament = arena.prepare(["laplace(scale=tune)"], **settings)
        test = tournament.plan.resolved.splits["test"]
        if spoil:
            test.labels.copy_(test.labels.flip(0))
        summary = tournament.play(serial=True)
        trained = [s for s in tournament.plan.stages.values() if s.kind == "train"]
        assert [stage.label for stage in trained] == ["train none", "train the client alone"]
        (search,) = {id(m.search): m.search for m in matches_of(summary) if m.search}.values()
        return search, rows(summary)["laplace(scale=tune)"]

    (search, row), (spoilt, other) = choose(False), choose(True)
    assert search == spoilt
    assert row["accuracy"] != other["accuracy"]
    scores = [point.score for point in search.points if point.score]
    assert len(search.points) > len(set(scores)) == len(scores) > 1
    typed = rows(
        arena.play(
            [f"laplace(scale={row['parameters']['scale']})"],
            training__epochs=6,
            data__validation=0.15,
            accuracy_budget=10,
        )
    )
    assert len({r["mse"] for name, r in typed.items() if name != "none"}) == 1


def test_the_chosen_setting_is_one_of_the_few_that_were_trained(arena, monkeypatch):
    def price(trial, inputs):
        return Priced(0.9 - sum(part.alpha for part in trial.parts) / 300, 500), None

    monkeypatch.setattr(PriceTrial, "run", price)
    monkeypatch.setattr(GuideTrial, "run", lambda trial, _: (Guided(trial.parts[0].alpha), None))
    tournament = arena.prepare(["nopeek(alpha=tune)"], training__epochs=1)
    summary = tournament.play(serial=True)
    (search,) = (match.search for match in matches_of(summary) if match.search)
    trainings = [s for s in tournament.plan.stages.values() if s.label.startswith("train nopeek")]
    assert len(trainings) == len(search.points) <= 4
    assert search.points_lost == pytest.approx(3, abs=1)


def test_tune_searches_every_listed_strength_and_names_what_has_none(dial, monkeypatch, capsys):
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)
    register("plain")(dataclass(type("Plain", (Defense,), {"release": lambda s, z, x: z})))
    run = ["run", "smoke", "-a", "linear", "-d", "dial(a=[1, 2], b=2)", "-d", "plain", "--tune"]
    assert main([*run, "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "at most" in printed.out
    assert "no `tunable` strength: plain" in printed.err
    assert main([*run, "--serial"]) == 0
    assert set(results().board().defense) == {"none", "plain", "dial(a=tune, b=2.0)"}


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("laplace(scale=tune)", {"data__validation": 0}, "data.validation above 0"),
        ("dropout(p=tune(0, 1))", {}, "below 1"),
        ("laplace(scale=tune(1, 1))", {}, "must differ"),
        ("laplace(scale=tune(1))", {}, r"tune\(a, b\)"),
        ("laplace(scael=tune(1, 2))", {}, "Did you mean 'scale'"),
        ("laplace(in_training=tune(0, 1))", {}, "int or float"),
        ("bottleneck(channels=tune(1, 2.5))", {}, "whole numbers"),
        ("ressfl(client_lr=tune)", {}, "declares no range"),
        ("ressfl(mode=tune)", {}, "'aware', 'simple' or 'freeze'"),
        ("laplace(scale=tune)+laplace(scale=tune)", {}, "only once"),
    ],
)
def test_what_cannot_be_tuned_is_refused(arena, spec, settings, message):
    with pytest.raises(InputError, match=message):
        arena.prepare([spec], **settings)


# They cost no accuracy, so there is no price to tune them to.
DETECTORS = ("splitguard", "splitout", "scrutinizer")


@pytest.mark.parametrize("name", sorted(set(built_in(Defense)) - {"none", "trained", *DETECTORS}))
def test_every_built_in_declares_a_strength_that_it_accepts_throughout(name):
    (entrant,) = resolve(Defense, [name], {}, tune=True)
    ((key, own),) = entrant.ranges.items()
    assert entrant.label == f"{name}({key}=tune)" and key in declared(type(entrant.plugin))
    assert len({with_values(entrant, {key: own.at(p)}).version for p in (0, 0.5, 1)}) == 3


@given(st.floats(-1e6, 1e6).map(lambda x: round(x, 4)), st.floats(1e-3, 1e6), st.booleans())
def test_a_range_runs_from_end_to_end_in_order(start, width, rising):
    own = Range(start, start + (width if rising else -width), whole=False, ordered=True)
    values = [own.at(step / 8) for step in range(9)]
    assert (values[0], values[-1]) == (own.start, own.stop)
    assert all((a < b) == rising for a, b in itertools.pairwise(values))


@given(st.sampled_from([(0, 0.95), (1, 0.005), (-0.001, -1), (1, 0.5)]), st.floats(0, 1.5))
def test_a_value_gives_its_position_back(ends, position):
    own = Range(*ends, whole=False, ordered=True, is_open=True)
    assert own.position(own.at(position)) == pytest.approx(position, abs=0.01)


def test_a_price_within_sampling_error_of_the_edge_is_flagged():
    search = Search(guide="", chosen={"a": 1}, budget=3.0, points_lost=3.3, limit=None, points=[])
    played = [
        match("none", accuracy=0.98),
        *(match(f"typed {a}", accuracy=a) for a in (0.98, 0.952, 0.948, 0.9)),
        *(match(f"tuned {a}", accuracy=a, search=search) for a in (0.94, 0.88)),
    ]
    board = ranked(played, info(test_images=500, image_counts={"validation": 500}))[0]
    assert {row["defense"]: (row["status"], row["flags"]) for row in board.rows} == {
        "none": ("ranked", []),
        "typed 0.98": ("ranked", []),
        "typed 0.952": ("ranked", ["near_budget"]),
        "typed 0.948": ("over_budget", ["near_budget"]),
        "typed 0.9": ("over_budget", []),
        "tuned 0.94": ("ranked", []),
        "tuned 0.88": ("over_budget", []),
    }

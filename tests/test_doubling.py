"""Budgets double while a rank is open, as the attacker's own images tell."""

from dataclasses import dataclass, replace

import pytest
import torch
from simulated_effort import on_average

from arena import Attack, Defense, InputError, Model, require
from arena.leaderboards.tables.listing import board_table
from arena.ranking.boards import boards_of
from arena.store.records import Effort
from arena.tracks.activations.doubling import HORIZON, extrapolated
from support import match, matches_of, ranked, rows, untimed


@dataclass
class Echo(Model):
    """Its client sends the pixels themselves, so that a test's attack can choose its error."""

    def blocks(self, channels):
        return [torch.nn.Identity(), torch.nn.AvgPool2d(2)]


@dataclass
class Veil(Defense):
    """It adds `lasting` + `fading` / effort to the error that `Fading` leaves."""

    lasting: float = 0.0
    fading: float = 0.0

    def release(self, z, x):
        return z


@dataclass
class Fading(Attack):
    """It leaves an error of `floor` + 1 / `effort`, in units of 0.0001."""

    effort: int = 1
    floor: float = 1.0
    limit: int = 10**6
    budget_parameter = "effort"

    def __post_init__(self):
        require(self.effort <= self.limit, "too much")

    def run(self, view, ctx):
        taken = torch.zeros(())
        for step in ctx.repeat(self.effort, taken=taken):
            taken += 1
            ctx.log("step", step)
        (veil,) = view.encode.parts or [Veil()]
        black, white = view.client(torch.arange(2.0).view(2, 1, 1, 1))
        images = (view.activations - black) / (white - black)
        miss = 0.01 * (self.floor + veil.lasting + (1 + veil.fading) / taken).sqrt()
        return torch.where(images > 0.5, images - miss, images + miss)


SOUND, SLOW = Veil(lasting=8.0), Veil(lasting=1.0, fading=40.0)
"""At first `SLOW` looks four times as private as `SOUND`, and in the end a quarter as private."""


def prepare(arena, defenses, attacks=None, doublings=8):
    settings = {"activations__doublings": doublings, "activations__rank_by": "mse"}
    settings |= {"accuracy_budget": 100, "training__epochs": 1}
    return arena.prepare(defenses, attacks or [Fading()], model=Echo(), **settings)


def play(*arguments, **options):
    """Return the summary, and the rows of the undefended model, `SOUND` and `SLOW`."""
    summary = prepare(*arguments, **options).play(serial=True)
    board = rows(summary)
    names = ["none", "Veil(lasting=8.0)", "Veil(lasting=1.0, fading=40.0)"]
    return summary, *map(board.get, names)


def test_clear_ranks_cost_one_doubling_of_the_leading_attack(arena):
    summary, plain, sound, _ = play(arena, [SOUND], [Fading(), Fading(floor=3)])
    assert [(row["rank"], row["budget"], row["converged"]) for row in (sound, plain)] == [
        (1, 2, True),
        (2, 2, True),
    ]
    assert {m.effort.doublings for m in matches_of(summary) if "floor=3" in m.attack} == {0}
    assert plain["last_gain"] == pytest.approx(0.25, rel=0.01)
    assert plain["expected_gain"] == pytest.approx(1 - (1 + 1 / 32) / 1.5, abs=0.1)
    table = board_table(boards_of(summary.played)[0])
    assert f"{plain['expected_gain']:.0%}" in table.cells[1]
    assert any(note.count("Expected gain") for note in table.notes)


def test_effort_goes_to_the_open_rank_until_it_is_right(arena):
    summary, plain, sound, slow = play(arena, [SOUND, SLOW])
    assert (sound["rank"], slow["rank"], slow["converged"], slow["flags"]) == (1, 2, True, [])
    assert plain["budget"] == 2 < slow["budget"] < 64
    assert slow["mse"] == pytest.approx(0.0001 * (2 + 41 / slow["budget"]), rel=0.01)
    (own,) = (one for one in matches_of(summary) if one.defense == slow["defense"])
    results = map(summary.played.output.results.stage_result, own.attack_stages)
    levels = [result for result in results if not result.label.startswith("score")]
    assert own.seconds == pytest.approx(sum(level.seconds for level in levels))
    assert levels[0].curves["step"] == list(range(slow["budget"]))
    again = play(arena, [SOUND, SLOW])[0]
    assert (again.run, rows(again)) == (0, rows(summary))


@pytest.mark.parametrize(("attack", "doublings"), [(Fading(), 1), (Fading(limit=2), 8)])
def test_an_attack_that_ends_too_soon_earns_no_better_rank(arena, attack, doublings):
    _, _, sound, slow = play(arena, [SOUND, SLOW], [attack], doublings)
    assert slow["mse"] > 2 * sound["mse"]
    assert (sound["rank"], slow["rank"]) == (1, 1)
    assert (slow["budget"], slow["converged"], slow["flags"]) == (2, False, ["unconverged"])


def test_a_rival_on_the_board_keeps_a_rank_open(arena):
    far = Veil(lasting=40.0, fading=150.0)
    name = "Veil(lasting=40.0, fading=150.0)"
    alone = rows(play(arena, [far])[0])[name]["budget"]
    play(arena, [Veil(lasting=70.0)])
    summary = play(arena, [far])[0]
    assert alone == 2 < rows(summary)[name]["budget"]
    assert play(arena, [far])[0].run == 0


def test_a_result_for_another_board_doubles_until_nothing_is_left_to_gain(arena):
    tournament = prepare(arena, [])
    choices = replace(tournament.choices, has_unknown_rivals=True)
    row = rows(replace(tournament, choices=choices).play(serial=True))["none"]
    assert (16 <= row["budget"] < 256, row["expected_gain"] < 0.03) == (True, True)


def test_an_entry_that_sends_the_same_messages_meets_the_effort_already_spent(arena):
    def in_training(defenses, **changes):
        settings = {"activations__doublings": 4, "activations__epochs": None}
        settings["activations__rank_by"] = "mse"
        tournament = arena.prepare(defenses, [Fading()], model=Echo(), **settings)
        choices = replace(tournament.choices, **changes)
        return rows(replace(tournament, choices=choices).play(serial=True), "training")

    before = in_training([], has_unknown_rivals=True)["none"]
    (late,) = (row for name, row in in_training([SOUND]).items() if name != "none")
    assert (late["budget"], late["mse"]) == (16, before["mse"])


def test_a_close_attack_gets_its_chance_and_a_new_one_takes_no_doubling_away(arena):
    twin, slow, quick = Veil(lasting=0.15), Fading(floor=0.1), Fading(effort=64, floor=0.9)
    _, first, *_ = play(arena, [twin], [quick, slow], doublings=3)
    assert (first["attack"], first["budget"]) == ("Fading(floor=0.1)", 8)
    assert play(arena, [], [slow], doublings=3)[1]["mse"] == first["mse"]


def test_an_interruption_changes_no_decision_and_leaves_the_results_so_far(arena, monkeypatch):
    expected, run, calls = untimed(rows(play(arena, [SOUND, SLOW])[0]).values()), Fading.run, []

    def interrupted(self, view, ctx):
        if self.effort == 8 and not calls:
            calls.append(self)
            raise KeyboardInterrupt
        return run(self, view, ctx)

    monkeypatch.setattr(Fading, "run", interrupted)
    arena.out = arena.out.parent / "interrupted"
    tournament = prepare(arena, [SLOW, SOUND])
    with pytest.raises(KeyboardInterrupt):
        tournament.play(serial=True)
    (info,) = tournament.output.boards.infos()
    roster = tournament.output.boards.roster(info.id)[0]
    (slow,) = (one for one in roster.matches if "fading" in roster.label(one.defense))
    assert (slow.status, slow.effort.budget < 8) == ("done", True)
    assert untimed(rows(play(arena, [SOUND, SLOW])[0]).values()) == expected


def test_a_later_run_leaves_a_result_on_the_board_while_it_adds_effort(arena, monkeypatch):
    def interrupted(self, view, ctx):
        raise KeyboardInterrupt

    play(arena, [])
    monkeypatch.setattr(Fading, "run", interrupted)
    tournament = prepare(arena, [])
    tournament = replace(tournament, choices=replace(tournament.choices, has_unknown_rivals=True))
    with pytest.raises(KeyboardInterrupt):
        tournament.play(serial=True)
    (info,) = tournament.output.boards.infos()
    (plain,) = tournament.output.boards.roster(info.id)[0].matches
    assert (plain.status, plain.effort.budget) == ("done", 2)


@pytest.mark.parametrize(("floor", "power"), [(0, 0.3), (0, 1), (1, 0.5), (1, 1), (20, 1)])
def test_the_extrapolation_follows_a_power_of_the_budget(floor, power):
    errors = [floor + 2 ** (-power * level) for level in range(3 + HORIZON)]
    assert extrapolated(errors[:3]) == pytest.approx(1 - errors[-1] / errors[2], abs=0.08)


def test_a_doubling_that_lost_ground_is_no_proof_of_convergence():
    assert extrapolated([1, 1]) == 0 < 0.05 < extrapolated([1, 1.12])


def test_stopping_early_seldom_changes_a_rank_and_seldom_claims_a_wrong_one():
    found = on_average(60, most=5, span=30)
    assert found["effort"] < 0.7 and found["changed"] < 0.12
    assert found["wrong"] < 0.1 * found["wrong without doubling"]
    assert found["claims"] > 0.9 * found["claims without doubling"]


@pytest.mark.parametrize(
    ("changes", "rank"),
    [
        ({}, 2),
        ({"flags": ["unconverged"]}, 1),
        ({"effort": Effort(budget=2, doublings=1, last_gain=0.2, expected_gain=0.3)}, 1),
        ({"effort": Effort(budget=2, doublings=1, last_gain=0.03, expected_gain=0.05)}, 2),
    ],
)
def test_no_entry_is_better_by_what_more_effort_would_take_away(changes, rank):
    played = [match("none", mse=0.01), match("ahead", mse=0.017, **changes)]
    ahead, plain = ranked(played)[0].rows
    assert (ahead["rank"], plain["rank"], "unconverged" in ahead["flags"]) == (1, rank, rank == 1)


def test_a_plugin_that_changes_its_globals_is_still_played_once(arena):
    calls = []

    @dataclass
    class Counting(Defense):
        def release(self, z, x):
            calls.append(1)
            return z

    tournament = arena.prepare([Counting()], [TwoFaced()], activations__doublings=2)
    assert rows(tournament.play(serial=True))["Counting"]["budget"] == 2
    assert [s.label for s in tournament.plan.stages.values()].count("release Counting") == 1


def test_without_a_doubling_nothing_claims_to_have_converged(arena):
    summary, row, *_ = play(arena, [], [Fading(effort=64)], 0)
    assert (row["budget"], row["converged"], row["expected_gain"]) == (64, None, None)
    assert any(
        "activations.doublings" in n for n in board_table(boards_of(summary.played)[0]).notes
    )


@dataclass
class TwoFaced(Attack):
    """Improves on the victims' images with its budget, but never on its own."""

    effort: int = 1
    budget_parameter = "effort"

    def run(self, view, ctx):
        answer = torch.ones(len(view.activations), *view.auxiliary.shape[1:])
        answer[:12] /= self.effort
        return answer


def test_only_held_out_images_decide_and_the_attack_never_has_them(arena, monkeypatch):
    seen, run = [], TwoFaced.run
    monkeypatch.setattr(TwoFaced, "run", lambda s, view, c: seen.append(view) or run(s, view, c))
    tournament = arena.prepare([], [TwoFaced()], activations__doublings=5)
    row = rows(tournament.play(serial=True))["none"]
    assert (row["budget"], row["last_gain"]) == (2, 0)
    assert row["mse"] > 0.5  # The second level was no better for her, so the first stands.
    auxiliary = tournament.plan.resolved.splits["auxiliary"].floats()
    assert torch.equal(seen[0].auxiliary, auxiliary[4:])
    torch.testing.assert_close(seen[0].activations[12:], seen[0].client(auxiliary[:4]))


@pytest.mark.parametrize("attack", ["l0(steps=12)", "optimize(steps=4)"])
def test_built_in_attacks_go_on_from_their_last_rung(arena, attack, monkeypatch):
    steps, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: steps.append(1) or step(self))
    row = rows(arena.play([], [attack], activations__doublings=2))["none"]
    assert len(steps) == row["budget"] > int(attack[:-1].partition("=")[2])


def test_a_budget_that_is_no_field_is_refused(arena):
    wrong = dataclass(type("Wrong", (TwoFaced,), {"budget_parameter": "steps"}))
    with pytest.raises(InputError, match="must name a field"):
        arena.prepare([], [wrong()])


def test_a_naive_attack_shares_its_twins_work_where_nothing_is_released(arena):
    twins = ["l0", "l0(adaptive=false)"]
    stages = [s for s in arena.to_run(["nopeek", "laplace"], twins) if s.startswith("l0")]
    assert [s for s in stages if "false" in s] == ["l0(adaptive=false) against laplace"]
    found = {m.attack: m for m in matches_of(arena.play([], twins))}
    assert found[twins[0]].scores == found[twins[1]].scores
    assert ["naive" in found[twin].flags for twin in twins] == [False, True]

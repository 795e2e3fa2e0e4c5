"""Budgets double until that stops paying, on the attacker's own images."""

from dataclasses import dataclass

import pytest
import torch

from arena import Attack, Defense, InputError, require
from arena.leaderboards.tables.listing import board_table
from arena.ranking.boards import boards_of
from support import matches_of, rows


@dataclass
class Echo(Defense):
    """Sends the pixels themselves, so that a test's attack can choose its error."""

    def build(self, model, ctx):
        model.server.insert(0, torch.nn.Sequential(*model.client[1:]))
        del model.client[1:]


@dataclass
class Fading(Attack):
    """Leaves an error of `floor` + 1 / `effort`, in units of 0.0004."""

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
            print("stepped")
        if view.activations.shape[1:] != view.auxiliary.shape[1:]:
            return torch.ones(len(view.activations), *view.auxiliary.shape[1:])
        black, white = view.client(torch.arange(2.0).view(2, 1, 1, 1))
        images = (view.activations - black) / (white - black)
        miss = 0.02 * (self.floor + 1 / taken).sqrt()
        return torch.where(images > 0.5, images - miss, images + miss)


def play(arena, attacks, doublings):
    settings = {"activations__doublings": doublings, "activations__rank_by": "mse"}
    summary = arena.play([Echo()], attacks, **settings)
    own = {m.attack: m for m in matches_of(summary) if m.defense == "Echo"}
    assert len(own) == len(attacks)
    return summary, own


def test_the_leader_doubles_until_it_gains_under_three_per_cent(arena, capsys):
    summary, own = play(arena, [Fading(floor=1.4), Fading(floor=9)], 8)
    row = rows(summary)["Echo"]
    # Going to 16 gains 4.1%, and going to 32 gains 2.1%.
    assert (row["budget"], row["converged"], "unconverged" in row["flags"]) == (32, True, False)
    assert row["last_gain"] == pytest.approx(1 / 32 / (1.4 + 1 / 16), rel=0.01)
    assert row["mse"] == pytest.approx(0.0004 * (1.4 + 1 / 32), rel=0.01)
    assert own["Fading(floor=9)"].effort.doublings == 0
    table = board_table(boards_of(summary.played)[0])
    assert {"Budget", "Last gain"} <= set(table.headings)
    cache = summary.played.output.results
    stage_results = [cache.stage_result(key) for key in own["Fading(floor=1.4)"].attack_stages]
    levels = [
        stage_result for stage_result in stage_results if not stage_result.label.startswith("score")
    ]
    assert len(levels) == 6
    assert own["Fading(floor=1.4)"].seconds == pytest.approx(sum(level.seconds for level in levels))
    assert levels[0].curves["step"] == list(range(32))
    # On the undefended model neither gains, so each doubles once: 32 + 1 + 2 + 2 steps in all.
    assert capsys.readouterr().err.count("stepped") == 37


@pytest.mark.parametrize(("attack", "doublings"), [(Fading(), 2), (Fading(limit=4), 8)])
def test_a_budget_that_ends_too_soon_is_flagged(arena, attack, doublings):
    row = rows(play(arena, [attack], doublings)[0])["Echo"]
    assert (row["budget"], row["converged"], "unconverged" in row["flags"]) == (4, False, True)


def test_a_close_rival_gets_its_chance_and_may_take_the_lead(arena):
    summary, own = play(arena, [Fading(effort=64), Fading(floor=0.1)], 3)
    assert own["Fading(effort=64)"].effort.doublings == 1
    assert rows(summary)["Echo"]["attack"] == "Fading(floor=0.1)"


def test_a_new_rival_takes_no_doubling_away(arena):
    alone = rows(play(arena, [Fading(floor=0.1)], 4)[0])["Echo"]
    summary, _ = play(arena, [Fading(floor=0.1), Fading(effort=64, floor=0.5)], 4)
    assert rows(summary)["Echo"] == alone


def test_a_plugin_that_changes_its_globals_is_still_played_once(arena):
    calls = []

    @dataclass
    class Counting(Defense):
        def release(self, z, x):
            calls.append(1)
            return z

    tournament = arena.prepare([Counting()], [Fading()], activations__doublings=2)
    assert rows(tournament.play(serial=True))["Counting"]["rank"]
    assert [s.label for s in tournament.plan.stages.values()].count("release Counting") == 1


def test_without_a_doubling_nothing_claims_to_have_converged(arena):
    summary, _ = play(arena, [Fading(effort=64)], 0)
    assert {row["converged"] for row in rows(summary).values()} == {None}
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

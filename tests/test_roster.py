"""No board shows a row that is not true."""

import importlib
import os
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import arena as public
from arena import Attack, Defense, check, results
from arena.attacks.inverters import L0
from arena.cli.main import main
from arena.leaderboards.tables.wording import notes
from arena.plugins.identity import identify
from arena.ranking.boards import boards_of
from support import SilentPublisher, matches_of, rows, write_plugin

NOISE = "return z + self.strength * torch.randn_like(z)"
ATTACK = """
from dataclasses import dataclass
from arena import Attack
from arena import register

@register("guess")
@dataclass
class Guess(Attack):
    shift: int = 0

    def run(self, view, ctx):
        return view.auxiliary[self.shift :][: len(view.activations)] * {}
"""


def statuses(summary):
    return {name: row["status"] for name, row in rows(summary).items()}


@pytest.fixture
def run(monkeypatch):
    """`arena run` on the default data, so that the commands on its boards can be followed."""
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)

    def play(*words):
        assert main([*words, "--serial"]) == 0
        return results("elsewhere").board().set_index("defense")

    return play


def test_an_edit_makes_her_other_rows_stale_until_their_command_is_run(run, capsys):
    start = ["run", "smoke", "--out", "elsewhere", "--plugin", "hers.py", "-a", "linear"]
    start += ["--set", "accuracy_budget=100", "--set", "store=kept"]
    write_plugin("hers.py", "return z * 0")
    run(*start, "-d", "hers(strength=0.5)", "-d", "hers", "--set", "defaults.hers.strength=2")
    write_plugin("hers.py", NOISE)
    board = run(*start, "-d", "hers(strength=3)")
    assert "Stale, since their code or weights have changed: " in capsys.readouterr().err
    old = ["hers", "hers(strength=0.5)"]
    assert set(board.index[board.status == "stale"]) == set(old)
    assert board.loc[old, ["rank", "mse"]].isna().all(axis=None)
    assert set(results("elsewhere").matches().query("defense == 'hers'").status) == {"stale"}
    for reason in board.reason[old]:
        replayed = run(*shlex.split(reason.partition("Run: arena ")[2]))
    assert (set(replayed.index), set(replayed.status)) == (set(board.index), {"ranked"})
    assert replayed.mse["hers(strength=0.5)"] < replayed.mse["hers"]


def test_taking_an_edit_back_makes_the_old_rows_current_again(arena):
    def play(body, spec):
        plugins = [write_plugin("hers.py", body)]
        return statuses(arena.play([spec], plugins=plugins, accuracy_budget=100))

    play(NOISE, "hers(strength=[1, 2])")
    play("return z", "hers(strength=3)")
    board = play(NOISE, "laplace")  # Loading her file is enough to show which code she has.
    assert [name for name, status in board.items() if status != "ranked"] == ["hers(strength=3.0)"]


def test_an_entry_with_fewer_seeds_costs_the_others_none_of_theirs(arena):
    three = rows(arena.play(seeds=3))["none"]
    plugins = [write_plugin("hers.py", "return z")]
    summary = arena.play(["hers"], plugins=plugins, seeds=1)
    board = rows(summary)
    assert board["none"] == three | {"tied": True, "pareto": board["none"]["pareto"]}
    assert [board["hers"][key] for key in ("rank", "seeds", "points_lost")] == [1, 1, 0]
    assert any("Entries have 1 to 3 seeds" in n for n in notes(boards_of(summary.played)[0]))
    board = rows(arena.play(["hers"], plugins=plugins))
    differing = {key for key, value in board["hers"].items() if value != board["none"][key]}
    assert differing <= {"defense", "parameters", "flags"}


def test_a_token_attack_joins_a_strong_one_of_its_class_and_replaces_nothing(arena):
    strong = rows(arena.play([], [L0(steps=6000, epochs=20)]))["none"]
    arena.play([], ["l0(epochs=20, adaptive=false)"])
    summary = arena.play([], ["l0(epochs=20)", L0(steps=1, epochs=1)])
    assert rows(summary)["none"]["mse"] <= strong["mse"]
    assert sorted(match.attack for match in matches_of(summary)) == [
        *("l0(epochs=20)", "l0(epochs=20, adaptive=false)"),
        *("l0(steps=1, epochs=1)", "l0(steps=3, epochs=20)"),
    ]


def test_an_attack_that_no_parameter_tells_from_the_last_replaces_it_with_a_notice(arena, capsys):
    @dataclass
    class Dim(Attack):
        def run(self, view, ctx):
            return self.gain * view.auxiliary[: len(view.activations)]

    for gain in (0.5, 1.0):
        attack = Dim()
        attack.gain = gain
        assert "Replaced" not in capsys.readouterr().err
        summary = arena.play([], [attack])
    assert "Replaced the attack Dim" in capsys.readouterr().err
    assert len(matches_of(summary)) == 1


@pytest.mark.parametrize("edited", ["guess", "guess(shift=1)"])
def test_editing_the_only_attack_leaves_the_other_rows_unranked_with_their_models(arena, edited):
    Path("guess.py").write_text(ATTACK.format(0.5))
    arena.play(["nopeek", "laplace"], ["guess"], ["guess.py"])
    Path("guess.py").write_text(ATTACK.format(0.9))
    board = rows(arena.play(["laplace"], [edited], ["guess.py"]))
    assert (board["nopeek"]["status"], board["nopeek"]["rank"]) == ("stale", None)
    assert (board["laplace"]["mse"] is None) == (edited != "guess")
    assert main(["store", "--prune", "--out", str(arena.out)]) == 0
    left = arena.to_run(["nopeek"], ["guess"], ["guess.py"])
    assert not any(label.startswith(("train", "release")) for label in left)
    replayed = arena.play(["nopeek", "laplace"], ["guess", edited], ["guess.py"])
    assert all(row["mse"] for row in rows(replayed).values())


def test_dropping_the_only_attack_keeps_the_models(arena, monkeypatch):
    monkeypatch.setattr("arena.leaderboards.publishing.Publisher", SilentPublisher)
    arena.play(["nopeek"])
    for command in (["drop", "-a", "linear"], ["store", "--prune"]):
        assert main([*command, "--out", str(arena.out)]) == 0
    assert all("linear" in label for label in arena.to_run(["nopeek"]))


def test_a_dropped_entry_that_plays_again_brings_no_old_match_back(arena, monkeypatch):
    monkeypatch.setattr("arena.leaderboards.publishing.Publisher", SilentPublisher)
    arena.play(["laplace"], seeds=2)
    assert main(["drop", "-d", "laplace", "--out", str(arena.out)]) == 0
    for _ in range(2):
        summary = arena.play(["laplace"], seeds=1)
        assert [m.seed for m in matches_of(summary) if m.defense == "laplace"] == [0]


def test_a_label_never_changes(arena):
    arena.play(["laplace"], ["linear"])
    summary = arena.play(["laplace(scale=[1, 2])"], ["linear(draws=[4, 2])"])
    assert set(rows(summary)) == {"none", "laplace", "laplace(scale=2.0)"}
    assert {match.attack for match in matches_of(summary)} == {"linear", "linear(draws=2)"}
    summary = arena.play(["laplace", "laplace(scale=1)"], defaults={"laplace": {"scale": 5}})
    assert set(rows(summary)) == {"none", "laplace", "laplace(scale=2.0)", "laplace(scale=5.0)"}


@dataclass
class Applying(Defense):
    function: object = None
    strength: float = 1.0

    def release(self, z, x):
        return self.function(z)


def script_class(body, **names):
    scope = {"__name__": "__main__", "dataclass": dataclass, "Defense": Defense, **names}
    exec(f"@dataclass\nclass Hers(Defense):\n def release(self, z, x):\n  {body}", scope)
    return scope["Hers"]()


@pytest.mark.parametrize(
    "defense",
    [
        lambda module: Applying(module.blur),
        lambda module: Applying(module.Blur().apply),
        lambda module: script_class("return blur(z)", blur=module.blur),
        lambda module: script_class("return blurs.blur(z)", blurs=module),
        lambda module: script_class("from blurs import blur; return blur(z)"),
    ],
    ids=["field", "method", "global", "module", "late import"],
)
def test_editing_a_function_that_an_object_imports_redoes_it(arena, monkeypatch, defense):
    def load(factor):
        text = f"def blur(z): return z * {factor}\nclass Blur:\n def apply(s, z): return blur(z)\n"
        Path("blurs.py").write_text(text)
        os.utime("blurs.py", (0, len(text)))  # As if it had been edited before Python started.
        monkeypatch.delitem(importlib.sys.modules, "blurs", raising=False)
        importlib.invalidate_caches()
        return [defense(importlib.import_module("blurs"))]

    monkeypatch.syspath_prepend(Path.cwd())
    arena.play(load("0"))
    assert arena.to_run(load("0")) == []
    board = rows(arena.play(load("1.0")))
    assert {row["mse"] for row in board.values() if row["rank"]} == {board["none"]["mse"]}
    assert sum(bool(row["rank"]) for row in board.values()) == 2


def test_a_function_edited_but_not_reloaded_never_passes_for_the_new_text(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("late.py").write_text("def blur(z): return 0\n")
    module = importlib.import_module("late")
    Path("late.py").write_text("def blur(z): return z * 1\n")
    os.utime("late.py", (0, (public._IMPORTED_AT + time.time()) / 2))
    unreloaded = identify(Applying(module.blur))
    assert unreloaded == identify(Applying(module.blur))
    assert unreloaded != identify(Applying(importlib.reload(module).blur))


@dataclass(slots=True)
class Slotted:
    scale: float
    extra: list = field(default_factory=list)

    def __call__(self, z):
        return self.scale * z


@pytest.mark.parametrize(
    "holding",
    [
        lambda n: torch.nn.Dropout(n / 10).forward,
        lambda n: torch.tensor(float(n)).mul,
        lambda n: Slotted(n),
        lambda n: Slotted(n).__call__,
        lambda n: np.random.default_rng(n),
        lambda n: torch.Generator().manual_seed(n),
    ],
)
def test_what_is_behind_a_parameter_is_part_of_the_identity(holding):
    one, again, two = (identify(Applying(holding(n))) for n in (1, 1, 2))
    assert one == again != two


def test_editing_a_plugin_evaluator_starts_a_new_board(arena, capsys):
    text = (
        "from dataclasses import dataclass\nfrom torch import nn\nfrom arena import *\n"
        "@register('judge')\n@dataclass\nclass Judge(Model):\n"
        " def blocks(self, c): return [nn.Conv2d(c, {}, 3), nn.ReLU()]\n"
    )
    boards, settings = [], {"classes__evaluator": {"name": "judge", "width": None}}
    for width in (2, 3):
        Path("judge.py").write_text(text.format(width))
        boards.append(arena.play([], ["gmi"], ["judge.py"], **settings).played.info.id)
    assert boards[0] != boards[1]
    assert f"arena board --board {boards[0]}" in capsys.readouterr().err
    show = ["board", "--out", str(arena.out), "--format", "json"]
    tables = [(main([*show, *b]), capsys.readouterr().out) for b in ([], ["--board", boards[0]])]
    assert [status for status, _ in tables] == [0, 0]
    assert tables[0] != tables[1]
    assert main([*show, "--board", "nowhere"]) == 2


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (["setup"], r"only setup\(\), which never run"),
        (["fit"], r"only fit\(\), which never run"),
        (["setup", "guarantee"], r"only setup\(\) and guarantee\(\)"),
        (["fit", "update"], r"fit\(\) never runs"),
    ],
)
def test_the_check_names_hooks_that_would_never_run(hooks, message):
    idle = dataclass(type("Idle", (Defense,), dict.fromkeys(hooks, lambda self, *given: None)))
    with pytest.raises(AssertionError, match=message):
        check(idle())

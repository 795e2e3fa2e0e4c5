"""Lists in settings play a board each, and tables over them can be cut down for a paper."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from arena import Defense, InputError, Model, register, results
from arena.cli.main import main
from arena.engine.protocol.studies import read_variants
from arena.engine.protocol.values import parse_override
from arena.leaderboards.pages.saving import save_reports
from arena.leaderboards.tables import wording
from arena.leaderboards.tables.formats import as_markdown
from arena.leaderboards.tables.listing import board_table
from arena.ranking.boards import boards_of
from arena.ranking.studies import series
from support import BLANK_PLOT, info, match, ranked, rows


@pytest.fixture
def board(arena, capsysbinary):
    def shown(*arguments, status=0):
        capsysbinary.readouterr()
        assert main(["board", "--out", str(arena.out), *arguments]) == status
        printed = capsysbinary.readouterr()
        return (printed.err if status else printed.out).decode()

    return shown


def variants(*texts, source="smoke"):
    return read_variants(source, dict(map(parse_override, texts)))


def test_a_study_gives_the_boards_of_separate_runs_and_shares_their_stages(arena, board):
    study = arena.play(["laplace"], model__cut=[1, 2], data__size=[8, 12])
    # Each board trains once, and releases, attacks and scores twice. It also trains and tests
    # the client alone, and each size has its guesses.
    assert (len(study.boards), study.run, study.failed) == (4, 4 * 9 + 2, 0)
    together = json.loads(board("--format", "json"))
    places = [(row["data.size"], row["model.cut"], row["cut"]) for row in together[::2]]
    assert places == [(8, 1, 1), (8, 2, 2), (12, 1, 1), (12, 2, 2)]
    assert len(results(arena.out).board()) == 8
    lines = [(key, len(own)) for key, own in series([boards_of(b)[0] for b in study.boards])]
    assert sorted(lines) == [("data.size", 2)] * 2 + [("model.cut", 2)] * 2
    with pytest.raises(InputError, match=r"--board ID: \w+ \(data.size=8, model.cut=1\)"):
        results(arena.out).per_image("none")

    alone = arena.play(["laplace"], model__cut=1, data__size=12)
    assert alone.run == 0
    own = json.loads(board("--format", "json"))
    assert own == json.loads(board("--board", together[4]["board"], "--format", "json"))
    assert [row["mse"] for row in own] == [row["mse"] for row in together[4:6]]
    assert json.loads(board("--all", "--format", "json")) == together
    assert "model.cut" in board("--all", "--format", "latex")


def test_no_run_overwrites_an_earlier_report_and_the_overview_plots_across_runs(arena, monkeypatch):
    # Only the overview's plots are really drawn.
    monkeypatch.setattr("arena.leaderboards.pages.plots.plots", lambda _: {"trade-off": BLANK_PLOT})
    first = arena.play(model__cut=1)
    save_reports(first.boards)
    kept = arena.out / "reports" / first.played.info.id / "report.html"
    page = kept.read_bytes()
    second = arena.play(model__cut=2)
    save_reports(second.boards)
    assert kept.read_bytes() == page
    assert second.played.info.id in (arena.out / "report.html").read_text()
    assert 'href="reports/report.html"' in (arena.out / "report.html").read_text()
    overview = (arena.out / "reports" / "report.html").read_text()
    assert f'href="./{first.played.info.id}/report.html"' in overview
    assert "Aligned MSE against model.cut" in overview
    save_reports(arena.play(model__cut=[1, 2]).boards)
    assert [p.name for p in (arena.out / "plots").iterdir()] == ["activations-across-model.cut.pdf"]


def test_only_lists_that_the_key_would_refuse_are_studies():
    @register("stack")
    @dataclass
    class Stack(Model):
        widths: list[int] | None = None
        word: str = ""
        depth: int = 1

        def blocks(self, channels):
            return [nn.Identity()] * 3

    one = ["classes.private=[2,3]", "activations.epochs=[1,2]", "model.widths=[1,2]", "name=[a,b]"]
    (plain,) = variants(*one, "model.name=stack", "model.word=True")
    assert plain.protocol.name == "[a,b]"
    assert plain.protocol.model.model_extra.items() >= {"widths": [1, 2], "word": "True"}.items()
    assert len(variants("model.depth=[1,2,3]", "model.name=stack")) == 3
    varied = variants("model.name=[small, vgg11]", "training.augment=[[], [flip, crop]]")
    assert [(v.protocol.model.name, v.protocol.training.augment) for v in varied] == [
        ("small", []),
        ("small", ["flip", "crop"]),
        ("vgg11", []),
        ("vgg11", ["flip", "crop"]),
    ]
    Path("sub").mkdir()
    Path("sub/p.toml").write_text('[data]\nname = ["digits", "a/b"]\n[defaults.l0]\nsteps = [1, 2]')
    names = [v.protocol.data.name for v in variants(source="sub/p.toml")]
    assert names == ["digits"] * 2 + [str(Path("sub/a/b").absolute())] * 2


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("share_pictures=True", True),
        ("training.lr=.5", 0.5),
        ("training.augment=flip", ["flip"]),
        ("defenses=[laplace, dropout]", ["laplace", "dropout"]),
        (
            "defenses=[laplace(scale=[1, 2]), topk+dropout]",
            ["laplace(scale=[1, 2])", "topk+dropout"],
        ),
        ("defenses=laplace", ["laplace"]),
        ("classes.private=[cat, 3]", ["cat", 3]),
        ("defaults.laplace.in_training=True", True),
        ("defaults.ressfl.mode=freeze", "freeze"),
        ("note=True", "True"),
        ("data.name=.5", ".5"),
    ],
)
def test_settings_and_specs_share_their_values(text, value):
    (variant,) = variants(text)
    assert list(variant.settings.values()) == [value]


@given(
    st.sampled_from(["model.cut", "defenses", "data.name", "defaults.topk.keep", "x"]), st.data()
)
def test_any_value_is_read_or_refused(key, data):
    value = data.draw(st.text("[](){},='\" .-1aT\\\0", min_size=1))
    try:
        assert variants(f"{key}={value}")
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__cut": [1, 9]}, "cut of small"),
        ({"model__cut": []}, "empty list"),
        ({"model__cut": [1, 1]}, "the same board"),
        ({"seeds": [1, 2]}, "the same board"),
        ({"defaults__laplace__scale": [1.0, 2.0]}, "sweep a defense"),
        ({"data__split_seed": list(range(51)), "model__cut": [1, 2]}, "102 boards; the limit"),
        ({"data__split_seed": list(range(50)), "seeds": 500}, "25,000 matches; the limit"),
        ({"epochs": 5}, "Did you mean 'training.epochs'"),
        ({"defenses": ["laplace,dropout"]}, "-d laplace -d dropout"),
        ({"defenses": ["l2"]}, "-a l2"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_right_form(arena, settings, message):
    with pytest.raises(InputError, match=message):
        arena.prepare(**settings)


@pytest.mark.usefixtures("without_plots")
def test_filters_and_columns_cut_every_format_and_an_ablation_gets_its_switches(arena, board):
    @register("two_part")
    @dataclass
    class TwoPart(Defense):
        clip: bool = True
        shift: bool = True
        unused: int = 3

        def release(self, z, x):
            return (z.clamp(max=1) if self.clip else z) + self.shift

    played = rows(arena.play(["two_part(clip=[true, false], shift=[true, false])", "laplace"]))
    latex = [
        line for line in board("-d", "two_part", "--format", "latex").split("\n") if "&" in line
    ]
    cells = [line.split(" & ")[1:4] for line in latex]
    assert cells[0] == ["Defense", "clip", "shift"]
    assert sorted(cells[1:]) == [[r"two\_part", a, b] for a in ("no", "yes") for b in ("no", "yes")]
    chosen = ["-d", "two_part(clip=false)", "-d", "lap*", "--columns", "defense,rank,shift,mse"]
    listed = json.loads(board(*chosen, "--format", "json"))
    assert {row["shift"] for row in listed} == {True, False, None}
    assert all(row["rank"] == played[row["defense"]]["rank"] for row in listed)
    in_csv = csv.DictReader(io.StringIO(board(*chosen, "--format", "csv")))
    assert [(list(r), float(r["mse"])) for r in in_csv] == [(list(r), r["mse"]) for r in listed]
    assert "| Defense | Rank | shift | MSE ↑ |\n" in board(*chosen, "--format", "markdown")
    page = board(*chosen, "--format", "html", "--figures", "figures")
    assert "clip=false" in page
    assert '<td class="name">two_part(clip=true' not in page
    assert sorted(p.name for p in Path("figures").iterdir()) == [
        ".arena",
        "activations-pictures.pdf",
        "activations-trade-off.pdf",
    ]
    assert len(json.loads(board("--matches", "-d", "none", "-a", "lin*", "--format", "json"))) == 1
    assert "Did you mean 'laplace'" in board("-d", "laplac", status=2)
    assert "Did you mean 'bytes_sent'" in board("--columns", "byte_sent", status=2)


def test_few_images_get_more_epochs_unless_she_has_chosen_them(arena):
    def epochs(**settings):
        return arena.prepare(**settings).plan.resolved.protocol.training.epochs

    arena.protocol = "digits"  # 200 private images make 8 steps to an epoch.
    assert (epochs(), epochs(training__epochs=3)) == (48, 3)
    assert epochs(training__min_steps=80, training__epochs=3) == 10
    Path("hers.toml").write_text('extends = "quickstart"\n[training]\nepochs = 2')
    arena.protocol = "hers.toml"
    assert epochs() == 2
    arena.protocol, arena.data = "quickstart", None
    assert epochs() == 7


@pytest.mark.parametrize(
    ("accuracy", "majority", "images", "expected"),
    [
        (0.98, 0.1, 500, []),
        (0.23, 0.025, 4000, ["barely learnt"]),
        (0.91, 0.9, 4000, ["barely learnt"]),
        (1.0, 0.025, 40, ["40 test images"]),
        (0.23, 0.025, 40, ["barely learnt", "40 test images"]),
    ],
)
def test_a_board_warns_at_its_top(accuracy, majority, images, expected):
    (own,) = ranked([match("none", accuracy=accuracy)], info(majority=majority, test_images=images))
    assert len(wording.warnings(own)) == len(expected)
    top = as_markdown(board_table(own)).partition("| Rank")[0]
    assert all(words in top for words in expected)

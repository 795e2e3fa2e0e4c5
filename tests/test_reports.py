"""A report as a stranger reads it."""

import base64
import html
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from arena import results
from arena.cli.main import main
from arena.defenses.laplace import Laplace
from arena.leaderboards.pages.curves import tuning_curves
from arena.leaderboards.pages.report import Report
from arena.leaderboards.pages.saving import save_reports
from arena.leaderboards.tables import explaining
from arena.leaderboards.tables.finding import finding
from arena.leaderboards.tables.formats import as_latex
from arena.leaderboards.tables.listing import COSTS, Listing, board_table
from arena.leaderboards.tables.wording import ACCURACY, number, over_seeds
from arena.ranking.boards import boards_of
from support import HOSTILE_NAMES, match, program, ranked


def test_the_printed_command_gives_this_board_or_says_why_none_can(arena, capsys, without_plots):
    play = ["run", "smoke", "--serial", "-a", "linear"]
    first = ["-d", "laplace", "-d", "dropout+topk(keep=0.5)", "-d", "bottleneck"]
    assert main([*play, *first, "--set", "defaults.laplace.scale=0.2"]) == 0
    assert main([*play, "-d", "topk", "--set", "defaults.dropout.p=0.9"]) == 0
    assert main(["board", "--format", "html"]) == 0
    (command,) = re.findall(r"<pre>arena (.*)</pre>", capsys.readouterr().out)
    words = [*shlex.split(html.unescape(command)), "--serial", "--out", "again"]
    assert "bottleneck" in words
    assert main(words) == 0
    same = ["rank", "accuracy", "mse", "parameters"]
    assert results("again").board()[same].equals(results().board()[same])
    assert main([*words, "--set", "data.limit=150"]) == 2
    assert "the images, the protocol or the arena's version differ" in capsys.readouterr().err

    commands, (remark,) = explaining.reproduction(boards_of(arena.play(["topk"]).played))
    assert (commands, "from Python" in remark) == ([], True)
    mixed = replace(arena, data=None).play(["topk", Laplace(0.3)])
    (command,), (remark,) = explaining.reproduction(boards_of(mixed.played))
    assert ("topk" in command, "laplace" in command, "laplace" in remark) == (True, False, True)


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ([match("a", mse=0.02)], "No defense here stops the leak"),
        (
            [match("a", mse=0.02)],
            "0.0200 for the best defense, a; 0.0100 with no defense; 0.0600 for a",
        ),
        ([match("a", mse=0.02), match("b", mse=0.07)], "Against b, no attack did better"),
        ([match("a", mse=0.0101)], "No defense within the budgets is surely more private"),
        ([match("b", mse=0.07, accuracy=0.5)], "Every defense is over budget"),
        ([match("none", mse=0.07), match("b", mse=0.08)], "ranks nothing"),
        ([match("none", status="failed")], "No entry is complete"),
    ],
)
def test_a_board_says_whether_anything_is_protected(others, words):
    assert words in finding(ranked([match("none"), *others])[0])


@pytest.mark.parametrize(
    ("alone", "opens", "pointless"), [(0.88, True, True), (0.879, True, False), (0.8, False, False)]
)
def test_a_board_says_when_the_client_alone_would_do(alone, opens, pointless):
    played = [match("none"), match("a", mse=0.02, accuracy=0.88)]
    played = [replace(m, scores=m.scores | {"client_alone_accuracy": alone}) for m in played]
    said = finding(ranked(played)[0])
    assert said.startswith("The client alone is enough") == opens
    assert ("pointless" in said and said.endswith(": a.")) == pointless


def test_every_term_is_defined_and_entries_show_their_own_parameters(arena, without_plots):
    attacks = ["linear", "gmi", "pcat"]
    boards = boards_of(arena.play(["laplace(scale=0.3)"], attacks).played)
    for board in boards:
        table = board_table(board)
        terms = dict(listed := list(explaining.glossary(board, table)))
        assert len(terms) == len(listed)
        undefined = {heading.rstrip(" ↑↓") for heading in table.headings} - terms.keys()
        assert undefined == {"Defense", "Notes"}
        assert terms.keys() >= {"none", "Pareto" if board.ranked else "unmeasured"}
        assert board.track.about.count(". ") == 1
    page = Report(boards[:1]).files()["report.html"].decode()
    assert "Add independent Laplace" in page
    assert "scale=0.3, in_training=false" in page
    assert "warmup_steps" not in page


def test_two_seeds_give_their_range_and_a_long_board_says_what_it_leaves_out():
    seeds = [match("none", accuracy=a, seed=seed) for seed, a in enumerate((0.4, 0.716))]
    assert board_table(ranked(seeds)[0]).cells[0][2] == "55.8% (40.0%–71.6%)"
    files = Report(ranked([match(f"d{i}", mse=i / 999) for i in range(25)] + seeds[:1])).files()
    assert b"Bars show" not in files["report.html"]
    drawn = base64.b64decode(re.search(rb'<img alt="Plot[^,]+,([^"]+)', files["report.html"])[1])
    assert b"6 more; see the table" in drawn


@given(st.lists(st.floats(0, 1), min_size=2, max_size=6))
def test_no_interval_of_an_accuracy_passes_0_or_100_per_cent(values):
    for text in (over_seeds(ACCURACY, values), number(ACCURACY, max(values), 0.4 * max(values))):
        mean, *rest = map(float, re.findall(r"[\d.]+", text))
        ends = [mean - rest[0], mean + rest[0]] if "±" in text else rest
        assert all(-0.11 <= end <= 100.11 for end in ends)


def test_a_tie_is_explained_by_its_own_scores():
    played = [match("none"), match("a", mse=0.02), match("b", mse=0.021)]
    (board,) = ranked(played)
    assert "ranked 1 score from 0.0200 to 0.0210" in " ".join(board_table(board).notes)
    filtered = " ".join(board_table(replace(board, standings=board.standings[:1])).notes)
    assert "shared rank. A rank" in filtered


def test_every_seeds_search_is_joined_and_ringed(arena):
    (board,) = boards_of(arena.play(["laplace(scale=tune)"], seeds=2).played)
    tuned, axes = [s for s in board.standings if s.searches], Figure().add_subplot()
    legend = tuning_curves(tuned, board, axes)
    assert [name for _, name in legend[1:3]] == ["seed 0", "seed 1"]
    first, second, rings, *_ = axes.lines
    assert first.get_linestyle() != second.get_linestyle() != "None"
    for line, ring in zip((first, second), rings.get_xydata().tolist(), strict=True):
        assert ring in line.get_xydata().tolist()


def test_the_reports_and_plots_of_a_study_are_titled_by_what_varies(arena, without_plots):
    boards = arena.play(model__cut=[1, 2], training__clients=[1, 2]).boards
    save_reports(boards)
    pages = (page.read_text() for page in arena.out.glob("reports/*/report.html"))
    assert {re.search("<h1>(.*)</h1>", page)[1] for page in pages} == {
        f"smoke with model.cut={cut}, training.clients={n}" for cut in (1, 2) for n in (1, 2)
    }
    headings = re.findall("<h3>(.* against .*)</h3>", (arena.out / "report.html").read_text())
    assert len(set(headings)) == len(headings) > 1


@pytest.mark.slow
def test_the_latex_compiles():
    played = [
        match(name, mse=0.001 * (1 + i + seed / 7), seed=seed, guarantee="(ε=8, δ=1e-05)-DP")
        for i, name in enumerate(["none", *HOSTILE_NAMES])
        for seed in range(3)
    ]
    for one in played:
        one.scores.update(bytes_sent=2048, client_macs=10**6, training_seconds=2.0)
    boards = ranked(played)
    listings = [Listing(boards), Listing(boards, matches=True), Listing(boards, columns=COSTS)]
    body = "\n".join(as_latex(listing.table()) for listing in listings)
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(f"{start}\n{body}\\end{{document}}")
    command = [program("pdflatex"), "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    assert subprocess.run(command).returncode == 0, Path("paper.log").read_text()

import csv
import io
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from arena.leaderboards.pages.report import Report
from arena.leaderboards.tables import formats
from arena.leaderboards.tables.listing import Listing, board_table
from support import HOSTILE_NAMES, info, match, ranked


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def board():
    matches = [
        match(name, HOSTILE_NAMES[0], 0.001 * (1 + i), epoch=epoch)
        for i, name in enumerate(["none", *HOSTILE_NAMES])
        for epoch in (None, 1)
    ]
    described = info(
        name=HOSTILE_NAMES[0], note=HOSTILE_NAMES[0], protocol={"training": {"epochs": 3}}
    )
    return ranked(matches, described)[0]


def match_table(board):
    return Listing([board], matches=True).table()


@pytest.mark.parametrize("table", [board_table, match_table])
def test_names_stay_text_in_the_terminal(board, table, capsys):
    formats.print_table(table(board))
    shown = capsys.readouterr().out
    assert all(name in shown for name in HOSTILE_NAMES)


def test_an_error_cannot_send_escape_codes_to_the_terminal(capsys):
    (board,) = ranked([match("none", status="failed", error="\x1b[2Jgone")])
    formats.print_table(board_table(board))
    assert "\x1b" not in capsys.readouterr().out


def test_names_are_never_formulas(board):
    names = [row["defense"] for row in csv.DictReader(io.StringIO(formats.as_csv(board.rows)))]
    assert set(names) == {"none", "'=1+1", *HOSTILE_NAMES} - {"=1+1"}
    assert (
        formats.as_csv([{"a": -0.5, "b": " @x", "c": "\t+1"}]).splitlines()[1] == "-0.5,' @x,' +1"
    )


def test_names_stay_text_in_markdown(board):
    page = Page(MarkdownIt().enable("table").render(formats.as_markdown(board_table(board))))
    assert set(HOSTILE_NAMES) <= set(page.texts)
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td", "ul", "li"}


def test_names_stay_text_in_latex(board):
    latex = formats.as_latex(match_table(board))
    for escaped in (r"a\_b \& 5\%", r"a\textbar{}b", "{[}red{]}", r"\textless{}script"):
        assert escaped in latex
    assert r"\$x\textasciicircum{}\$ 'q' \textbackslash{} &" in latex
    body = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert len({len(re.findall(r"(?<!\\)&", line)) for line in body}) == 1
    assert latex.isascii()


def test_the_report_is_self_contained_and_names_stay_text(board, request):
    files = Report([board]).files()
    page = Page(files["report.html"].decode())
    assert set(HOSTILE_NAMES) <= set(page.texts)
    assert "script" not in page.tags
    assert sum(source.startswith("data:") for source in page.sources) == 5
    assert {s for s in page.sources if not s.startswith("data:")} == files.keys() - {"report.html"}
    request.getfixturevalue("without_plots")
    alone = Page(Report([board], None, Listing([])).files()["report.html"].decode())
    assert all(source.startswith("data:") for source in alone.sources)
    for plot in ("trade-off", "epochs"):
        assert files[f"plots/activations-{plot}.pdf"].startswith(b"%PDF")


def test_a_board_of_failures_still_renders():
    (board,) = ranked([match("none", status="failed")])
    assert b"it broke" in Report([board]).files()["report.html"]
    assert '"rank": null' in formats.as_json(board.rows)

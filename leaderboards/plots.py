"""The report's plots. Series differ in shape, and in hues that suit colour-blind readers."""

import io
import itertools
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from arena.leaderboards.ranking import Board
from arena.leaderboards.rows import Row
from arena.leaderboards.standings import Standing
from arena.store.records import UNDEFENDED, Search

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#8C6D31")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "p")
MAX_LEGEND = 20
GREY = "#5f6670"
# Names are never TeX, and the PDFs carry TrueType fonts, as publishers ask.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 10.5,
    "pdf.fonttype": 42,
    "svg.hashsalt": "arena",
}

Legend = list[tuple[Any, str]]


def _styles() -> Iterator[dict[str, Any]]:
    for colour, marker in zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS)):
        yield {"color": colour, "marker": marker, "markersize": 7}


_CONTROL_STYLE: dict[str, Any] = {"color": "black", "marker": "*", "markersize": 11}


def _complete(board: Board) -> list[tuple[Standing, Row]]:
    return [(s, row) for s, row in zip(board.standings, board.rows, strict=True) if row["rank"]]


def _trade_off(board: Board, axes: Axes) -> Legend:
    score, complete, styles = board.sheet.ranks_by, _complete(board), _styles()
    families: dict[str, list[Row]] = defaultdict(list)
    for standing, row in complete:
        families[standing.entry.family].append(row)
    legend: Legend = []
    for family, rows in sorted(families.items()):
        rows.sort(key=lambda row: row[score])
        style = _CONTROL_STYLE if family == UNDEFENDED else next(styles)
        x, y = ([row[key] for row in rows] for key in (score, "accuracy"))
        x_error, y_error = ([row[f"{key}_ci"] or 0 for row in rows] for key in (score, "accuracy"))
        axes.errorbar(x, y, y_error, x_error, "none", ecolor=style["color"], alpha=0.4, linewidth=1)
        (line,) = axes.plot(x, y, linestyle="-" if len(rows) > 1 else "", zorder=3, **style)
        legend.append((line, family if len(rows) > 1 else rows[0]["defense"]))
    legend = legend[:MAX_LEGEND]
    front = sorted((row[score], row["accuracy"]) for _, row in complete if row["pareto"])
    (ring,) = axes.plot(*zip(*front, strict=True), "o:", ms=16, mfc="none", color=GREY, lw=1)
    legend.append((ring, "Pareto front"))
    row = complete[0][1]
    floor = row["accuracy"] + (row["points_lost"] - board.info.accuracy_budget) / 100
    if floor > 0:
        legend.append((axes.axhline(floor, color=GREY, linestyle="--", lw=1), "accuracy budget"))
    legend += _guess(board, row, axes.axvline)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Task accuracy")
    axes.set_xlabel(f"{board.sheet.axis} (more private →)")
    axes.margins(y=0.1)
    if board.sheet.ranking.digits is None:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlim(-0.04, 1.04)
    elif all(row[score] > 0 for _, row in complete):
        _logarithmic(axes)
    axes.xaxis.set_inverted(board.sheet.ranking.private == "lower")
    return legend


def _guess(board: Board, row: Row, draw_line: Callable[..., Line2D]) -> Legend:
    values = [row[control] for control in board.sheet.controls[:1] if row[control] is not None]
    return [(draw_line(value, color=GREY, ls="-.", lw=1), "no information") for value in values]


def _by_epoch(board: Board, axes: Axes) -> Legend:
    legend: Legend = []
    styles, complete = _styles(), _complete(board)
    last = board.info.protocol["training"]["epochs"]
    for standing, _ in complete[:MAX_LEGEND]:
        strongest_last = sorted(standing.series.items(), key=lambda item: -item[1].privacy)
        worst = {e or last: series.mean(board.sheet.ranks_by) for (_, e), series in strongest_last}
        style = _CONTROL_STYLE if standing.name == UNDEFENDED else next(styles)
        (line,) = axes.plot(*zip(*sorted(worst.items()), strict=True), **style)
        legend.append((line, standing.name))
    legend += _guess(board, complete[0][1], axes.axhline)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(
        xlabel="Training epoch", ylabel=board.sheet.axis, ylim=(min(0, axes.get_ylim()[0]), None)
    )
    return legend


def _searched(board: Board) -> list[Standing]:
    return [standing for standing, _ in _complete(board) if standing.searches]


def _curves(board: Board, axes: Axes) -> Legend:
    """Every seed's points; the first seed's are the largest, and joined."""
    legend: Legend = []
    chosen, first = [], _searched(board)[0].searches[0]
    for standing, style in zip(_searched(board)[:MAX_LEGEND], _styles(), strict=False):
        curve, *others = map(_places, standing.searches)
        joined = "-" if len(standing.searches[0].chosen) == 1 else ""
        (line,) = axes.plot(*zip(*curve.values(), strict=True), linestyle=joined, lw=1, **style)
        for other in others:
            faint: dict[str, Any] = style | {"markersize": 3.5, "alpha": 0.4, "linestyle": ""}
            axes.plot(*zip(*other.values(), strict=True), **faint)
        legend.append((line, standing.name))
        chosen.append(curve[tuple(standing.searches[0].chosen.values())])
    floor = chosen[0][1] + ((first.points_lost or 0) - first.budget) / 100
    (ring,) = axes.plot(*zip(*chosen, strict=True), "o", ms=16, mfc="none", color=GREY)
    edge = axes.axhline(floor, color=GREY, ls="--", lw=1)
    (guide,) = (sheet.ranking for sheet in board.info.sheets if sheet.name == first.guide)
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, floor - 0.1), min(high, axes.dataLim.y1 + 0.01))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Validation accuracy")
    axes.set_xlabel(f"{guide.heading} of a short attack (more private →)")
    if axes.dataLim.x0 > 0:
        _logarithmic(axes)
    axes.xaxis.set_inverted(guide.private == "lower")
    return [*legend, (ring, "chosen"), (edge, "accuracy budget")]


def _places(search: Search) -> dict[tuple[float, ...], tuple[float, float]]:
    """The score and accuracy of each setting that did not diverge, in the settings' order."""
    places = {
        tuple(point.parameters[key] for key in search.chosen): (point.score, point.accuracy)
        for point in search.points
        if point.score is not None and point.accuracy is not None
    }
    return dict(sorted(places.items()))


def _logarithmic(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = sorted(axes.get_xlim())
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 80 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def plots(board: Board) -> dict[str, dict[str, bytes]]:
    """Each plot that the board has data for, as `svg`, as a narrow `phone` SVG and as `pdf`."""
    if not _complete(board):
        return {}
    drawers = {"trade-off": _trade_off}
    if any(epoch for _, epoch in board.standings[0].opponents):
        drawers["epochs"] = _by_epoch
    if _searched(board):
        drawers["curves"] = _curves
    rendered: dict[str, dict[str, bytes]] = defaultdict(dict)
    # A name in a script that the font lacks draws as boxes; the tables still show it.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        for (name, draw), narrow in itertools.product(drawers.items(), (False, True)):
            figure = Figure(figsize=(4.2, 5.6) if narrow else (8.4, 4.2), layout="constrained")
            axes = figure.add_subplot()
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(color="#e6e8eb")
            _add_legend(figure, draw(board, axes), narrow)
            for key in ("phone",) if narrow else ("svg", "pdf"):
                buffer, kind = io.BytesIO(), "pdf" if key == "pdf" else "svg"
                undated = {"CreationDate" if kind == "pdf" else "Date": None}
                figure.savefig(buffer, format=kind, metadata=undated)
                rendered[name][key] = buffer.getvalue()
    return rendered


def _add_legend(figure: Figure, legend: list[tuple[Line2D, str]], narrow: bool) -> None:
    figure.legend(
        [handle for handle, _ in legend],
        [textwrap.fill(name, 18 if narrow else 40, max_lines=3) for _, name in legend],
        loc="outside lower center" if narrow else "outside right center",
        ncols=2 if narrow else 1,
        frameon=False,
        fontsize=9.5,
    )

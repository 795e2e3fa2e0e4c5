"""This module draws the plots of one board."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from arena.leaderboards.pages import drawing
from arena.leaderboards.pages.curves import tuning_curves
from arena.leaderboards.pages.drawing import CONTROL_STYLE, GREY, MAX_LEGEND, Legend
from arena.leaderboards.tables.wording import ACCURACIES
from arena.notices import examples
from arena.ranking.boards import Board
from arena.ranking.standings import BALANCED, Standing, epoch_of
from arena.store.records import UNDEFENDED


def _trade_off(board: Board, axes: Axes) -> Legend:
    families: dict[str, list[Standing]] = defaultdict(list)
    for standing in board.ranked:
        families[standing.entry.family].append(standing)
    legend, styles, keys = Legend(), drawing.styles(), (board.track.ranking, ACCURACIES[BALANCED])
    for family, members in families.items():
        members.sort(key=lambda standing: standing.score)
        style = CONTROL_STYLE if family == UNDEFENDED else next(styles)
        x, y = ([standing.row[key.name] for standing in members] for key in keys)
        x_bars, y_bars = (drawing.bars(key, (s.by_seed(key.name) for s in members)) for key in keys)
        axes.errorbar(x, y, y_bars, x_bars, "none", ecolor=style["color"], alpha=0.4, linewidth=1)
        (line,) = axes.plot(x, y, ls="-" if len(x) > 1 else "", zorder=3, alpha=0.85, **style)
        ranks = examples(sorted({standing.row["rank"] for standing in members}), 4)
        legend.append((line, f"{ranks}: {family if len(x) > 1 else members[0].name}"))
    legend = drawing.shortened(legend, len(legend), "more; see the table")
    if front := sorted((s.score, s.row[BALANCED]) for s in board.ranked if s.row["pareto"]):
        (ring,) = axes.plot(*zip(*front, strict=True), "o:", ms=16, mfc="none", color=GREY, lw=1)
        legend.append((ring, "Pareto front"))
    row = board.rows[0]
    floor = row[BALANCED] + (row["points_lost"] - board.info.accuracy_budget) / 100
    if floor > 0:
        legend.append((axes.axhline(floor, color=GREY, linestyle="--", lw=1), "accuracy budget"))
    if board.client_alone is not None:
        line = axes.axhline(board.client_alone, color=GREY, linestyle=":", lw=1.5)
        legend.append((line, "the client alone"))
    legend += _guess(board, axes.axvline)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Balanced accuracy" if board.is_uneven else "Task accuracy")
    axes.set_xlabel(f"{board.track.axis} (more private →)")
    axes.margins(y=0.14)
    if board.track.ranking.digits is None:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlim(-0.04, 1.04)
    elif all(standing.score > 0 for standing in board.ranked):
        drawing.logarithmic(axes.xaxis)
    axes.xaxis.set_inverted(board.track.ranking.private == "lower")
    _number_points(axes, [(s.score, s.row[BALANCED], s.row["rank"]) for s in board.ranked])
    return legend


def _number_points(axes: Axes, points: list[tuple[float, float, int]]) -> None:
    """Write each point's rank. Points that cover each other share a label, so none is hidden."""
    axes.autoscale_view()
    to_axes = axes.transData + axes.transAxes.inverted()
    groups: list[tuple[Any, tuple[float, float], list[int]]] = []
    for x, y, rank in points:
        place = to_axes.transform((x, y))
        near = next((ranks for at, _, ranks in groups if abs(at - place).max() < 0.045), None)
        if near is None:
            groups.append((place, (x, y), [rank]))
        else:
            near.append(rank)
    for _, point, ranks in groups:
        text = examples(sorted(set(ranks)), 4)
        axes.annotate(text, point, (0, 10), textcoords="offset points", ha="center", size=8.5)


def _guess(board: Board, draw_line: Callable[..., Line2D]) -> Legend:
    if board.guess is None:
        return []
    return [(draw_line(board.guess, color=GREY, ls="-.", lw=1), "a guess")]


def _by_epoch(board: Board, axes: Axes) -> Legend:
    legend, styles = Legend(), drawing.styles()
    last, score = board.info.epochs, board.track.ranks_by
    for standing in board.ranked[:MAX_LEGEND]:
        strongest_last = sorted(standing.results.values(), key=lambda results: -results.privacy)
        worst = {epoch_of(one.matches[0]) or last: one.mean(score) for one in strongest_last}
        style = CONTROL_STYLE if standing.name == UNDEFENDED else next(styles)
        (line,) = axes.plot(*zip(*sorted(worst.items()), strict=True), **style)
        legend.append((line, standing.name))
    legend = drawing.shortened(legend, len(board.ranked), "more are not drawn")
    legend += _guess(board, axes.axhline)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(
        xlabel="Training epoch", ylabel=board.track.axis, ylim=(min(0, axes.get_ylim()[0]), None)
    )
    return legend


def plots(board: Board) -> dict[str, dict[str, bytes]]:
    """Render each plot that the board has data for."""
    if not board.ranked:
        return {}
    drawers = {"trade-off": _trade_off}
    if any(epoch for _, epoch in board.standings[0].opponents):
        drawers["epochs"] = _by_epoch
    if tuned := [standing for standing in board.ranked if standing.searches]:
        drawers["curves"] = partial(tuning_curves, tuned)
    return {name: drawing.rendered(partial(draw, board)) for name, draw in drawers.items()}

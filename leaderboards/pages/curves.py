"""This module draws how entries were tuned, and how an attack learnt."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from arena.leaderboards.pages import drawing
from arena.leaderboards.pages.drawing import GREY, MAX_LEGEND, Legend
from arena.ranking.boards import Board
from arena.ranking.standings import Standing
from arena.store.records import Search

_DASHES = ("-", "--", ":", "-.")


def tuning_curves(tuned: Sequence[Standing], board: Board, axes: Axes) -> Legend:
    """Each seed has its own line, its ringed choice and its own edge of the budget."""
    legend: Legend = []
    chosen, floors, dashes = [], {}, {}
    for standing, style in zip(tuned[:MAX_LEGEND], drawing.styles(), strict=False):
        legend.append((Line2D([], [], lw=1, **style), standing.name))
        for seed, search in {m.seed: m.search for m in standing.counted if m.search}.items():
            curve, dashes[seed] = _places(search), _DASHES[seed % len(_DASHES)]
            joined = dashes[seed] if len(search.chosen) == 1 else ""
            axes.plot(*zip(*curve.values(), strict=True), linestyle=joined, lw=1, **style)
            chosen.append(place := curve[tuple(search.chosen.values())])
            floors[seed] = place[1] + ((search.points_lost or 0) - search.budget) / 100
    legend = drawing.shortened(legend, len(tuned), "more are not drawn")
    for seed in sorted(dashes) if len(dashes) > 1 else ():
        legend.append((Line2D([], [], color="black", ls=dashes[seed], lw=1), f"seed {seed}"))
    (ring,) = axes.plot(*zip(*chosen, strict=True), "o", ms=16, mfc="none", color=GREY)
    edges = [axes.axhline(y, color=GREY, ls=dashes[s], lw=2, alpha=0.4) for s, y in floors.items()]
    (guide,) = (t.ranking for t in board.info.tracks if t.name == tuned[0].searches[0].guide)
    low, high = axes.get_ylim()
    lowest = min(min(floors.values()) - 0.1, *(accuracy - 0.02 for _, accuracy in chosen))
    axes.set_ylim(max(low, lowest), min(high, axes.dataLim.y1 + 0.01))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel(f"Validation accuracy{', balanced' * board.is_uneven}")
    axes.set_xlabel(f"{guide.heading} of a short attack (more private →)")
    if axes.dataLim.x0 > 0:
        drawing.logarithmic(axes.xaxis)
    axes.xaxis.set_inverted(guide.private == "lower")
    return [*legend, (ring, "chosen"), (edges[0], "accuracy budget")]


def _places(search: Search) -> dict[tuple[float, ...], tuple[float, float]]:
    """Return the score and accuracy of each setting that was attacked, sorted by setting."""
    places = {
        tuple(point.parameters[key] for key in search.chosen): (point.score, point.accuracy)
        for point in search.points
        if point.score is not None and point.accuracy is not None
    }
    return dict(sorted(places.items()))


def row_curves(
    standing: Standing, attack: str, learning: Mapping[str, Sequence[float]]
) -> bytes | None:
    """Draw the attack's first curve, and the price of each setting tried, as one PNG."""
    keys = list(standing.searches[0].chosen) if standing.searches else []
    curves = list(learning.items())[:1]
    if not (count := len(curves) + len(keys)):
        return None
    with drawing.house_style():
        figure = Figure(figsize=(4.4 * count, 3))
        figure.subplots_adjust(0.25 / count, 0.17, 0.98, 0.9, wspace=0.35)
        panels = iter(figure.subplots(1, count, squeeze=False)[0])
        for (name, curve), axes in zip(curves, panels, strict=False):
            axes.plot(range(1, len(curve) + 1), curve, ".-", color=drawing.COLOURS[0])
            axes.set(title=drawing.wrapped(attack, 40), xlabel="Checks, in order")
            axes.set_ylabel(name.replace("_", " "))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for key, axes in zip(keys, panels, strict=False):
            _prices(standing.searches, key, axes)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=80)
    return buffer.getvalue()


def _prices(searches: Sequence[Search], key: str, axes: Axes) -> None:
    for search, style in zip(searches, drawing.styles(), strict=False):
        tried = sorted((p.parameters[key], p.accuracy) for p in search.points if p.accuracy)
        axes.plot(*zip(*tried, strict=True), ls="-" * (len(search.chosen) == 1), lw=1, **style)
        axes.axvline(search.chosen[key], color=style["color"], ls="--", lw=1)
    axes.set(title="Tuning: dashes mark the choice", xlabel=key, ylabel="Validation accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if axes.dataLim.x0 > 0:
        drawing.logarithmic(axes.xaxis)

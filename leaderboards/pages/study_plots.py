"""This module plots the score against a key that a study varies, with a line for each defense."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from arena.leaderboards.pages import drawing
from arena.leaderboards.pages.drawing import CONTROL_STYLE, GREY, MAX_LEGEND, Legend
from arena.notices import without_paths
from arena.ranking.boards import Board
from arena.ranking.studies import described, differences, series, spelt
from arena.store.records import UNDEFENDED

MAX_PLOTS = 24


def study_plots(boards: Sequence[Board]) -> Iterator[tuple[str, str, str, dict[str, bytes]]]:
    """Yield a plot's name, heading, caption and files, for each key and setting of the others."""
    everywhere, counts = differences([board.info for board in boards]), dict[str, int]()
    for key, group in itertools.islice(series(boards), MAX_PLOTS):
        values = [everywhere[board.info.id][key] for board in group]
        ranked = (standing.name for board in group for standing in board.ranked)
        if not (labels := list(dict.fromkeys(ranked))):
            continue
        counts[key] = counts.get(key, 0) + 1
        fixed = {k: v for k, v in everywhere[group[0].info.id].items() if k != key}
        seeds = max(row["seeds"] for board in group for row in board.rows)
        remarks = [
            "Bars show the spread over seeds, as in the table."
            if seeds > 1
            else "One seed, so no intervals.",
            f"Only the first {MAX_LEGEND} of {len(labels)} defenses are drawn; choose others with "
            "arena board -d." * (len(labels) > MAX_LEGEND),
        ]
        name = f"{group[0].track.name}-across-{key}" + f"-{counts[key]}" * (counts[key] > 1)
        files = drawing.rendered(partial(_draw, key, values, group, sorted(labels[:MAX_LEGEND])))
        against = f"{key}, with {described(fixed)}" if fixed else key
        yield name, against, " ".join(filter(None, remarks)), files


def _draw(
    key: str, values: Sequence[object], boards: Sequence[Board], labels: Sequence[str], axes: Axes
) -> Legend:
    track, styles, legend = boards[0].track, drawing.styles(), Legend()
    ranked = [(x, standing) for x, board in enumerate(boards) for standing in board.ranked]
    for label in labels:
        own = {x: standing for x, standing in ranked if standing.name == label}
        style = CONTROL_STYLE if label == UNDEFENDED else next(styles)
        scores = [standing.score for standing in own.values()]
        errors = drawing.bars(track.ranking, (s.by_seed(track.ranks_by) for s in own.values()))
        axes.errorbar(list(own), scores, errors, fmt="none", ecolor=style["color"], alpha=0.5, lw=1)
        legend.append((axes.plot(list(own), scores, **style)[0], label))
        over = {x: s.score for x, s in own.items() if s.row["status"] == "over_budget"}
        axes.plot(list(over), list(over.values()), linestyle="", mfc="white", **style)
    if any(standing.row["status"] == "over_budget" for _, standing in ranked):
        hollow = Line2D([], [], color=GREY, marker="o", mfc="white", linestyle="")
        legend.append((hollow, "over budget"))
    if guesses := {x: guess for x, _ in ranked if (guess := boards[x].guess) is not None}:
        (line,) = axes.plot(list(guesses), list(guesses.values()), color=GREY, ls="-.", lw=1)
        legend.append((line, "a guess"))
    axes.set_xticks(range(len(values)), [without_paths(spelt(value))[-24:] for value in values])
    axes.set(xlabel=key, ylabel=track.axis)
    if track.ranking.digits is None:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif all(standing.score > 0 for _, standing in ranked):
        drawing.logarithmic(axes.yaxis)
    return legend

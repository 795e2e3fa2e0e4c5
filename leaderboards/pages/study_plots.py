"""The score against a key that a study varies, with a line for each defense."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class StudyPlot:
    name: str
    key: str
    caption: str
    files: dict[str, bytes]


def study_plots(boards: Sequence[Board]) -> Iterator[StudyPlot]:
    """Of one track's boards: a plot for each key, and each setting of the other keys."""
    everywhere, counts = differences([board.info for board in boards]), dict[str, int]()
    for key, group in itertools.islice(series(boards), MAX_PLOTS):
        values = [everywhere[board.info.id][key] for board in group]
        ranked = (row["defense"] for board in group for row in board.rows if row["rank"])
        if not (labels := list(dict.fromkeys(ranked))):
            continue
        counts[key] = counts.get(key, 0) + 1
        fixed = {k: v for k, v in everywhere[group[0].info.id].items() if k != key}
        seeds = max(row["seeds"] for board in group for row in board.rows)
        remarks = [
            f"With {described(fixed)}." * bool(fixed),
            "Bars show the spread over seeds, as in the table."
            if seeds > 1
            else "One seed, so no intervals.",
            f"Only the first {MAX_LEGEND} of {len(labels)} defenses are drawn; choose others with "
            "arena board -d." * (len(labels) > MAX_LEGEND),
        ]
        yield StudyPlot(
            name=f"{group[0].track.name}-across-{key}" + f"-{counts[key]}" * (counts[key] > 1),
            key=key,
            caption=" ".join(filter(None, remarks)),
            files=drawing.rendered(partial(_draw, key, values, group, sorted(labels[:MAX_LEGEND]))),
        )


def _draw(
    key: str, values: Sequence[object], boards: Sequence[Board], labels: Sequence[str], axes: Axes
) -> Legend:
    track, styles, legend = boards[0].track, drawing.styles(), Legend()
    score, ranked = track.ranks_by, [[row for row in b.rows if row["rank"]] for b in boards]
    for label in labels:
        own = {x: row for x, rows in enumerate(ranked) for row in rows if row["defense"] == label}
        style = CONTROL_STYLE if label == UNDEFENDED else next(styles)
        scores = [row[score] for row in own.values()]
        errors = drawing.bars(
            s.by_seed(score) for x in own for s in boards[x].standings if s.name == label
        )
        axes.errorbar(list(own), scores, errors, fmt="none", ecolor=style["color"], alpha=0.5, lw=1)
        legend.append((axes.plot(list(own), scores, **style)[0], label))
        over = {x: row[score] for x, row in own.items() if row["status"] == "over_budget"}
        axes.plot(list(over), list(over.values()), linestyle="", mfc="white", **style)
    if any(row["status"] == "over_budget" for rows in ranked for row in rows):
        hollow = Line2D([], [], color=GREY, marker="o", mfc="white", linestyle="")
        legend.append((hollow, "over the accuracy budget"))
    guesses = {x: rows[0][c] for x, rows in enumerate(ranked) for c in track.controls[:1] if rows}
    if guesses and None not in guesses.values():
        (line,) = axes.plot(list(guesses), list(guesses.values()), color=GREY, ls="-.", lw=1)
        legend.append((line, "no information"))
    axes.set_xticks(range(len(values)), [without_paths(spelt(value))[-24:] for value in values])
    axes.set(xlabel=key, ylabel=track.axis)
    if track.ranking.digits is None:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif all(row[score] > 0 for rows in ranked for row in rows):
        drawing.logarithmic(axes.yaxis)
    return legend

"""Draw what benchmarks/attackers.py measured, a panel for each file.

python benchmarks/plot_attackers.py FIGURE.png FILE.json...
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from arena.leaderboards.pages.drawing import COLOURS, MARKERS


def main() -> None:
    target, *files = sys.argv[1:]
    figure = Figure(figsize=(4.6 * len(files), 3.8), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        found = json.loads(Path(file).read_text())
        for (name, points), colour, marker in zip(
            found["curves"].items(), COLOURS, MARKERS, strict=False
        ):
            _, errors, seconds = zip(*points, strict=True)
            width = 3 if name == "refiner" else 1.2
            axes.loglog(seconds, errors, color=colour, marker=marker, linewidth=width, label=name)
        if found["paper"]:
            axes.plot(*found["paper"][::-1], "k*", markersize=11, label="l2, the paper's recipe")
        axes.set(title=found["title"], xlabel="CPU seconds (log)", ylabel="MSE (log)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e8eb")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main()

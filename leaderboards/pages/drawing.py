"""All plots share this style. Series differ in shape, and in hues for colour-blind readers."""

import io
import itertools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from arena.notices import without_paths
from arena.ranking.statistics import spread
from arena.store.tracks import Column

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#8C6D31")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "p")
MAX_LEGEND = 20
GREY = "#5f6670"
# Names are never TeX, and the PDFs carry TrueType fonts, as publishers ask.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "figure.autolayout": False,
    "font.size": 10.5,
    "pdf.fonttype": 42,
    "svg.hashsalt": "arena",
}

Legend = list[tuple[Any, str]]


def styles() -> Iterator[dict[str, Any]]:
    for colour, marker in zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS)):
        yield {"color": colour, "marker": marker, "markersize": 7}


CONTROL_STYLE: dict[str, Any] = {"color": "black", "marker": "*", "markersize": 11}


def bars(column: Column, seeds: Iterable[Sequence[float]]) -> list[list[float]]:
    """Return each point's bar, below and above, as the tables show it."""
    spreads = [spread(values, column.most) for values in seeds]
    return [[below for below, _, _ in spreads], [above for _, above, _ in spreads]]


def shortened(legend: Legend, count: int, words: str) -> Legend:
    more = [(Line2D([], [], linestyle=""), f"{count - MAX_LEGEND} {words}")] * (count > MAX_LEGEND)
    return legend[:MAX_LEGEND] + more


@contextmanager
def house_style() -> Iterator[None]:
    # A name in a script that the font lacks draws as boxes; the tables still show it.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def saved(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate" if kind == "pdf" else "Date": None}
    figure.savefig(buffer, format=kind, metadata=undated)
    return buffer.getvalue()


def wrapped(name: str, width: int) -> str:
    """Wrap a name to three lines at most. A SPEC has no spaces, so it breaks between parts."""
    spaced = textwrap.fill(
        re.sub(r"(?<=[+(])(?=\w)", "\0 ", without_paths(name)), width, max_lines=3
    )
    return spaced.replace("\0 ", "").replace("\0", "")


def rendered(draw: Callable[[Axes], Legend]) -> dict[str, bytes]:
    """Draw a plot once, and save it as `svg`, as `pdf`, and as a narrow `phone` SVG."""
    with house_style():
        figure = Figure()
        axes = figure.add_subplot()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e8eb")
        legend = draw(axes)
        _lay_out(figure, legend, narrow=False)
        files = {kind: saved(figure, kind) for kind in ("svg", "pdf")}
        axes.set_xlabel(wrapped(axes.get_xlabel(), 40))
        _lay_out(figure, legend, narrow=True)
        return files | {"phone": saved(figure, "svg")}


def _lay_out(figure: Figure, legend: Legend, narrow: bool) -> None:
    names = [wrapped(name, 22 if narrow else 40) for _, name in legend]
    height = 0.22 * sum(1 + name.count("\n") for name in names)
    figure.set_size_inches((4.2, 4.2 + height / 2) if narrow else (8.4, max(4.2, height)))
    figure.legends.clear()
    figure.legend(
        [handle for handle, _ in legend],
        names,
        loc="outside lower center" if narrow else "outside right center",
        ncols=2 if narrow else 1,
        frameon=False,
        fontsize=9.5,
    )
    # A figure that owned the engine would be laid out and drawn again for every file.
    ConstrainedLayoutEngine().execute(figure)


def logarithmic(axis: Axis) -> None:
    """Call it after the axis has its label."""
    assert axis.axes is not None
    axis.axes.set(**{"xscale" if axis is axis.axes.xaxis else "yscale": "log"})
    low, high = sorted(axis.get_view_interval())
    subs = range(1, 10) if high < 4 * low else (1, 2, 5) if high < 80 * low else (1,)
    axis.set_major_locator(LogLocator(subs=tuple(subs)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
    axis.set_label_text(f"{axis.get_label_text()}, log scale")

"""This module chooses a board's pictures, and also sets them as a figure for a paper."""

import io
from collections.abc import Callable, Iterator, Sequence

from PIL import Image

from arena.leaderboards.tables import wording
from arena.ranking.boards import Board
from arena.ranking.standings import Standing
from arena.store.records import Match
from arena.store.tracks import Figure, Gallery

MAX_PICTURED = 30
_WIDTH, _LABEL_WIDTH, _GAP = 8.4, 2.0, 0.04
PictureSource = Callable[[Match, Sequence[str]], bytes | None]
"""It gives the named pictures of a match as one PNG, if it has them."""
Figures = list[tuple[Figure, bytes]]


def galleries(
    board: Board, source: PictureSource, only: Standing | None = None
) -> Iterator[tuple[Gallery, Figures]]:
    """Each entry is shown under its strongest attack, with the first seed."""
    shown = board.undefended_first[:MAX_PICTURED]
    for gallery in board.track.galleries if shown else ():
        wanted = [(figure, shown[0]) for figure in gallery.once]
        for standing in [only] if only else shown:
            attack = wording.attack_name(standing.row["attack"], standing.row["epoch"])
            caption = f"{attack}, {wording.number(board.track.ranking, standing.score)}"
            wanted.append((Figure(gallery.each, standing.name, caption), standing))
        pngs = ((figure, source(s.result.matches[0], figure.pictures)) for figure, s in wanted)
        if figures := [(figure, png) for figure, png in pngs if png]:
            yield gallery, figures


def as_pdf(gallery: Gallery, figures: Figures) -> bytes:
    """Set each figure beside its name, and leave its pixels as they are."""
    import matplotlib.figure

    from arena.leaderboards.pages import drawing

    images = [Image.open(io.BytesIO(png)) for _, png in figures]
    room = (_WIDTH - _LABEL_WIDTH) / (3 if gallery.by_class else 1)
    heights = [room * image.height / image.width for image in images]
    top = total = sum(heights) + _GAP * len(heights)
    with drawing.house_style():
        page = matplotlib.figure.Figure(figsize=(_LABEL_WIDTH + room, total))
        axes = page.add_axes((0, 0, 1, 1))  # Axes are slow to make, so all pictures share these.
        for (figure, _), image, height in zip(figures, images, heights, strict=True):
            top -= height + _GAP
            axes.imshow(image, interpolation="none", extent=(0, room, top, top + height))
            name = drawing.wrapped(figure.title, 28)
            axes.text(-0.01 * room, top + height / 2, name, size=8.5, ha="right", va="center")
        axes.set(xlim=(-_LABEL_WIDTH, room), ylim=(0, total))
        axes.set_axis_off()
        return drawing.saved(page, "pdf")

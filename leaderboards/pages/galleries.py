"""A board's pictures: which ones are shown, and the same as a figure for a paper."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arena.leaderboards.pages.pictures import arranged, mosaic, pictures_of, real_places
from arena.leaderboards.tables import wording
from arena.ranking.boards import Board
from arena.store.cache import StageCache
from arena.store.records import UNDEFENDED, Match
from arena.store.sheets import Figure, Gallery

MAX_PICTURED = 30
_WIDTH, _LABEL_WIDTH, _GAP = 8.4, 2.0, 0.04


@dataclass(frozen=True)
class Hung:
    """A gallery with its pictures."""

    gallery: Gallery
    classes: list[str]
    figures: list[tuple[Figure, np.ndarray, np.ndarray]]
    """Each with its images, and which of those are real."""
    left_out: int


def pictured(board: Board) -> Iterator[tuple[str, str, Match]]:
    """Each ranked row's title, caption and deciding match: the undefended model, then by rank."""
    sheet = board.sheet
    ranked = [(s, row) for s, row in zip(board.standings, board.rows, strict=True) if row["rank"]]
    for standing, row in sorted(ranked, key=lambda pair: pair[0].name != UNDEFENDED):
        attack = wording.attack_name(row["attack"], row["epoch"])
        caption = f"{attack}, {wording.number(sheet.ranking, row[sheet.ranks_by])}"
        yield row["defense"], caption, standing.result.matches[0]


def galleries(board: Board, results: StageCache) -> Iterator[Hung]:
    """The strongest attack's pictures for the first seed."""
    ranked = list(pictured(board))
    shown = [
        (title, caption, pictures)
        for title, caption, match in ranked[:MAX_PICTURED]
        if (pictures := pictures_of(match, results))
    ]
    for gallery in board.sheet.galleries if shown else ():
        figures = [(figure, shown[0][2]) for figure in gallery.once]
        figures += [(Figure(gallery.each, title, caption), own) for title, caption, own in shown]
        drawn = [
            (figure, rows, real_places(pictures, figure.pictures))
            for figure, pictures in figures
            if (rows := arranged(pictures, figure.pictures)) is not None
        ]
        if drawn:
            classes = board.info.class_names[: len(drawn[0][1])] if gallery.by_class else []
            yield Hung(gallery, classes, drawn, max(0, len(ranked) - MAX_PICTURED))


def as_pdf(hung: Hung) -> bytes:
    """Each figure beside its name, with the pixels as they are."""
    import matplotlib.figure

    from arena.leaderboards.pages import drawing

    images = [mosaic(rows, real) for _, rows, real in hung.figures]
    room = (_WIDTH - _LABEL_WIDTH) / (3 if hung.gallery.by_class else 1)
    heights = [room * image.height / image.width for image in images]
    width, top = _LABEL_WIDTH + room, (total := sum(heights) + _GAP * len(heights))
    with drawing.house_style():
        page = matplotlib.figure.Figure(figsize=(width, total))
        for (figure, *_), image, height in zip(hung.figures, images, heights, strict=True):
            top -= height + _GAP
            axes = page.add_axes((_LABEL_WIDTH / width, top / total, room / width, height / total))
            axes.imshow(np.asarray(image), interpolation="none")
            axes.set_axis_off()
            name = drawing.wrapped(figure.title, 28)
            axes.text(-0.01, 0.5, name, size=8.5, ha="right", va="center", transform=axes.transAxes)
        return drawing.saved(page, "pdf")

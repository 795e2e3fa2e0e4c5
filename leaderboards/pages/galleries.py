"""A board's pictures: which ones are shown, and the same as a figure for a paper."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from arena.leaderboards.tables import wording
from arena.ranking.boards import Board
from arena.store.records import UNDEFENDED, Match
from arena.store.tracks import Figure, Gallery

MAX_PICTURED = 30
_WIDTH, _LABEL_WIDTH, _GAP = 8.4, 2.0, 0.04
PictureSource = Callable[[Match, Sequence[str]], bytes | None]
"""Gives the named pictures of a match as one PNG, if it has them."""


@dataclass(frozen=True)
class FilledGallery:
    gallery: Gallery
    classes: list[str]
    figures: list[tuple[Figure, bytes]]
    left_out: int


def galleries(board: Board, source: PictureSource) -> Iterator[FilledGallery]:
    """The strongest attack's pictures for the first seed: the undefended model's, then by rank."""
    track = board.track
    ranked = [(s, row) for s, row in zip(board.standings, board.rows, strict=True) if row["rank"]]
    ranked.sort(key=lambda pair: pair[0].name != UNDEFENDED)
    for gallery in track.galleries if ranked else ():
        wanted = [(figure, ranked[0][0]) for figure in gallery.once]
        for standing, row in ranked[:MAX_PICTURED]:
            attack = wording.attack_name(row["attack"], row["epoch"])
            caption = f"{attack}, {wording.number(track.ranking, row[track.ranks_by])}"
            wanted.append((Figure(gallery.each, standing.name, caption), standing))
        figures = [
            (figure, png)
            for figure, standing in wanted
            if (png := source(standing.result.matches[0], figure.pictures))
        ]
        if figures:
            classes = board.info.class_names if gallery.by_class else []
            yield FilledGallery(gallery, classes, figures, max(0, len(ranked) - MAX_PICTURED))


def as_pdf(filled: FilledGallery) -> bytes:
    """Each figure beside its name, with the pixels as they are."""
    import matplotlib.figure

    from arena.leaderboards.pages import drawing

    images = [Image.open(io.BytesIO(png)) for _, png in filled.figures]
    room = (_WIDTH - _LABEL_WIDTH) / (3 if filled.gallery.by_class else 1)
    heights = [room * image.height / image.width for image in images]
    width, top = _LABEL_WIDTH + room, (total := sum(heights) + _GAP * len(heights))
    with drawing.house_style():
        page = matplotlib.figure.Figure(figsize=(width, total))
        for (figure, _), image, height in zip(filled.figures, images, heights, strict=True):
            top -= height + _GAP
            axes = page.add_axes((_LABEL_WIDTH / width, top / total, room / width, height / total))
            axes.imshow(image, interpolation="none")
            axes.set_axis_off()
            name = drawing.wrapped(figure.title, 28)
            axes.text(-0.01, 0.5, name, size=8.5, ha="right", va="center", transform=axes.transAxes)
        return drawing.saved(page, "pdf")

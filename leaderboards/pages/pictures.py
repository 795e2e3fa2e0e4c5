"""This module reads a match's pictures from the store, and lays them out."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image
from safetensors.numpy import load

from arena.store.cache import StageCache
from arena.store.records import Match
from arena.store.tracks import TrackInfo

Pictures = dict[str, np.ndarray]
_GAP = 2
_FRAMES = np.array([(255, 255, 255), (0, 190, 120), (70, 130, 255)], np.uint8)
"""A frame is white for a reconstruction, green for a real image, and blue for a control."""


def pictures_of(match: Match, results: StageCache) -> Pictures:
    """There are none if the match is unfinished, or if someone else's store holds it."""
    is_scored = match.status == "done" and match.stages
    result = results.stage_result(match.stages[0]) if is_scored else None
    content = result and results.tensors(match.stages[0], result)
    arrays = load(content) if content else {}
    prefix = "pictures/"
    return {name[len(prefix) :]: a for name, a in arrays.items() if name.startswith(prefix)}


def mosaic(rows: Sequence[np.ndarray] | np.ndarray, kinds: np.ndarray | None = None) -> Image.Image:
    """Tile rows of C×H×W images, and frame each by its kind. Without RGB, channel 0 is drawn."""
    grid = np.stack(list(rows))
    grid = grid if grid.shape[2] == 3 else grid[:, :, :1].repeat(3, axis=2)
    frames = np.full((*grid.shape[:3], grid.shape[3] + _GAP, grid.shape[4] + _GAP), 255, np.uint8)
    if kinds is not None:
        frames[:] = _FRAMES[kinds.astype(int)][..., None, None]
    frames[..., 1:-1, 1:-1], grid = grid, frames
    down, across, _, height, width = grid.shape
    canvas = grid.transpose(0, 3, 1, 4, 2).reshape(down * height, across * width, 3)
    return Image.fromarray(canvas)


def _arranged(pictures: Pictures, names: Sequence[str]) -> Image.Image | None:
    """Stack strips of images, or set grids side by side. Return None if one is missing."""
    if not names or not pictures.keys() >= set(names):
        return None
    join = np.stack if pictures[names[0]].ndim == 4 else np.hstack
    kinds = [
        np.full(
            pictures[name].shape[:-3], name.endswith("originals") + 2 * name.endswith("control")
        )
        for name in names
    ]
    return mosaic(join([pictures[name] for name in names]), join(kinds))


def thumbnail(match: Match, results: StageCache, track: TrackInfo) -> Image.Image | None:
    pictures = pictures_of(match, results)
    if (image := _arranged(pictures, track.thumbnail)) is None:
        return None
    zoom = max(1, 96 // pictures[track.thumbnail[0]].shape[-2])
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def as_png(rows: Sequence[np.ndarray] | np.ndarray, real: np.ndarray | None = None) -> bytes:
    return _png(mosaic(rows, real))


def stored_picture(results: StageCache | None, match: Match, names: Sequence[str]) -> bytes | None:
    image = _arranged(pictures_of(match, results) if results else {}, names)
    return _png(image) if image else None

"""Reading a match's pictures from the store, and laying them out."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image
from safetensors.numpy import load

from arena.store.cache import StageCache
from arena.store.records import Match
from arena.store.tracks import TrackInfo

Pictures = dict[str, np.ndarray]
_GAP, _GREEN = 2, (0, 190, 120)


def pictures_of(match: Match, results: StageCache) -> Pictures:
    """Empty for a match that is unfinished, or that someone else's store holds."""
    stage_result = (
        results.stage_result(match.stages[0]) if match.status == "done" and match.stages else None
    )
    content = stage_result and results.tensors(match.stages[0], stage_result)
    arrays = load(content) if content else {}
    prefix = "pictures/"
    return {name[len(prefix) :]: a for name, a in arrays.items() if name.startswith(prefix)}


def mosaic(rows: Sequence[np.ndarray] | np.ndarray, real: np.ndarray | None = None) -> Image.Image:
    """Rows of C×H×W images, in a green frame where `real`. Of odd channels, the first is drawn."""
    grid = np.stack(list(rows))
    grid = grid if grid.shape[2] == 3 else grid[:, :, :1].repeat(3, axis=2)
    frames = np.full((*grid.shape[:3], grid.shape[3] + _GAP, grid.shape[4] + _GAP), 255, np.uint8)
    if real is not None:
        frames[real] = np.array(_GREEN)[:, None, None]
    frames[..., 1:-1, 1:-1], grid = grid, frames
    down, across, _, height, width = grid.shape
    canvas = grid.transpose(0, 3, 1, 4, 2).reshape(down * height, across * width, 3)
    return Image.fromarray(canvas)


def arranged(pictures: Pictures, names: Sequence[str]) -> np.ndarray | None:
    """Strips of images one above the other, or grids side by side; None if one is missing."""
    if not names or not pictures.keys() >= set(names):
        return None
    chosen = [pictures[name] for name in names]
    return np.stack(chosen) if chosen[0].ndim == 4 else np.hstack(chosen)


def real_places(pictures: Pictures, names: Sequence[str]) -> np.ndarray:
    """Which of the `arranged` images are private originals."""
    marks = {n: np.full_like(pictures[n][..., :1, :1, :1], n.endswith("originals")) for n in names}
    found = arranged(marks, names)
    assert found is not None
    return found[..., 0, 0, 0].astype(bool)


def thumbnail(match: Match, results: StageCache, track: TrackInfo) -> Image.Image | None:
    pictures = pictures_of(match, results)
    if (rows := arranged(pictures, track.thumbnail)) is None:
        return None
    image, zoom = (
        mosaic(rows, real_places(pictures, track.thumbnail)),
        max(1, 96 // rows.shape[-2]),
    )
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def as_png(rows: Sequence[np.ndarray] | np.ndarray, real: np.ndarray | None = None) -> bytes:
    buffer = io.BytesIO()
    mosaic(rows, real).save(buffer, "PNG")
    return buffer.getvalue()


def stored_picture(results: StageCache | None, match: Match, names: Sequence[str]) -> bytes | None:
    pictures = pictures_of(match, results) if results else {}
    rows = arranged(pictures, names)
    return None if rows is None else as_png(rows, real_places(pictures, names))

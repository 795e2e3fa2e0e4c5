"""Decoding image files, once."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from arena import dry_run
from arena.data.collection import Collection, Geometry
from arena.data.depth import Depth
from arena.data.folders import Listing
from arena.data.labels import Labels
from arena.data.pixels import GREY_MODES, fit_planes, picture_planes, with_channels
from arena.data.room import Limit, affordable, keys_of
from arena.data.walking import FORMATS
from arena.errors import require
from arena.hashing import checksum, digest
from arena.notices import counted, examples, notice
from arena.store.atomic import private_mode, protect, replacing
from arena.store.names import CACHED_FILES

MAX_PIXELS = 150_000_000
DECODER_VERSION = 2
DRY_RUN_FILES, DRY_RUN_SAMPLE = 2000, 64
_KEYS = "keys"
T = TypeVar("T")


def read_listing(
    listing: Listing, geometry: Geometry, cache: Path | None, limit: Limit | None = None
) -> Collection:
    whole = Labels(
        rows=torch.arange(len(listing.files)),
        indices=torch.tensor(listing.labels),
        class_names=listing.class_names,
        held_out=torch.tensor(listing.held_out),
        attributes=listing.attributes,
    )
    if cache is None:
        labels, pixels, _, _ = _decode(listing, whole, geometry, limit)
        return labels.on(pixels, listing.files)
    # Each folder and geometry has one file, so an edited folder replaces its copy.
    path = cache / f"{digest(str(listing.files[0].parent), vars(geometry))}.safetensors"
    stamps = list(map(_stamp, listing.files))

    def seal(labels: Labels, pixels: Tensor) -> str:
        content = labels.rows.tolist(), pixels.shape, checksum(pixels.numpy().data)
        return digest(DECODER_VERSION, listing.crop, stamps, content)

    with suppress(OSError, ValueError, SafetensorError), safe_open(path, "pt") as stored:
        (name,) = set(stored.keys()) - {_KEYS}
        pixels, labels = stored.get_tensor(name), whole
        if limit and len(pixels) < len(whole):
            keys = stored.get_tensor(_KEYS).numpy()
            labels = whole[limit(whole, keys)] if len(keys) == len(whole) else whole
        if name == seal(labels, pixels):
            for remark in (stored.metadata() or {}).values():
                notice(remark)
            return labels.on(pixels, listing.files)
    if (dry := dry_run.CURRENT.get()) and len(whole) > DRY_RUN_FILES:  # Decoding would take long.
        few = whole[torch.arange(0, len(whole), len(whole) // DRY_RUN_SAMPLE)]
        shape = _decode(listing, few, geometry, None)[1].shape[1:]
        labels = affordable(whole, shape, limit)
        noise = dry.images(str(path), (len(labels), *shape))
        return labels.on(torch.from_numpy(noise), listing.files)
    labels, pixels, keys, remark = _decode(listing, whole, geometry, limit)
    if dry:
        return labels.on(pixels, listing.files)
    protect(cache, [CACHED_FILES], private_mode(cache.parent))
    with replacing(path, cache.parent) as draft:
        tensors = {seal(labels, pixels): pixels, _KEYS: torch.from_numpy(keys)}
        save_file(tensors, draft, {"depth": remark} if remark else None)
    return labels.on(pixels, listing.files)


def _stamp(file: Path) -> tuple[str, int, int, int]:
    require(file.exists(), f"The image {file} is missing")
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _each(files: list[Path], read: Callable[[Image.Image], T], activity: str) -> Iterator[T]:
    """Read every file, and name all that cannot be read rather than only the first."""
    faults = []
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        for file in counted(files, len(files), activity):
            try:
                with Image.open(file, formats=FORMATS) as picture:
                    yield read(picture)
            except UnidentifiedImageError:
                faults.append(f"{file} (damaged, or not an image)")
            except Exception as error:  # Pillow's decoders raise all kinds on damaged files.
                faults.append(f"{file} ({error})")
    require(not faults, f"Cannot read these images: {examples(faults)}")


def _header(picture: Image.Image) -> tuple[tuple[int, int], bool]:
    width, height = picture.size
    require(width * height <= MAX_PIXELS, f"it has over {MAX_PIXELS:,} pixels, the limit")
    # A phone's JPEG may carry a preview as a second frame. Any other frame would be lost.
    require(picture.format == "MPO" or not getattr(picture, "is_animated", False), "several frames")
    # Pillow reports a TIFF's size with its orientation already applied.
    turned = picture.format != "TIFF" and (
        picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    )
    return (width, height) if turned else (height, width), picture.mode in GREY_MODES


def _decode(
    listing: Listing, whole: Labels, geometry: Geometry, limit: Limit | None
) -> tuple[Labels, Tensor, np.ndarray, str]:
    """Decode the images that fit in memory.

    It also returns the keys of all the images if a limit chose by them, and any remark on depth.
    """

    def files(labels: Labels) -> list[Path]:
        return [listing.files[row] for row in labels.rows.tolist()]

    crop = listing.crop
    if geometry.size or geometry.exact:  # Then no file need be opened to see that it is too much.
        affordable(whole, (geometry.channels or 1, *geometry.size_for([])), limit)
    headers = list(_each(files(whole), _header, "Checking images"))
    sizes = [(crop, crop)] if crop else [size for size, _ in headers]
    size = geometry.size_for(sizes)
    channels = 1 if geometry.channels == 1 or all(grey for _, grey in headers) else 3
    if geometry.size is None and set(sizes) != {size}:
        notice(f"Scaling and centre-cropping the images to {size[0]}×{size[1]}")
    depth, keys, remark = Depth(), np.empty(0, np.int64), ""

    def decode(picture: Image.Image) -> np.ndarray:
        planes = picture_planes(picture, channels, depth)
        if crop:
            top, left = (max(0, side - crop) // 2 for side in planes.shape[1:])
            planes = planes[:, top : top + crop, left : left + crop]
        return fit_planes(planes, size)

    def all_keys() -> np.ndarray:
        nonlocal keys, remark
        keys = keys_of(_each(files(whole), decode, "Choosing images"), geometry.channels)
        if remark := depth.settle():
            keys = keys_of(_each(files(whole), decode, "Choosing images"), geometry.channels)
        return keys

    labels = affordable(whole, (geometry.channels or channels, *size), limit, all_keys)
    pixels = np.empty((len(labels), channels, *size), np.uint8)

    def decode_all() -> None:
        for index, image in enumerate(_each(files(labels), decode, "Decoding images")):
            pixels[index] = image

    decode_all()
    if not len(keys) and (remark := depth.settle()):
        decode_all()
    return labels, with_channels(torch.from_numpy(pixels), geometry.channels), keys, remark

"""Decoding image files, once."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from arena.contracts.images import Images
from arena.data.collection import Collection, Geometry, require_room
from arena.data.folders import Listing
from arena.data.pixels import GREY_MODES, fit_planes, flatten_picture, planes_of, with_channels
from arena.errors import require
from arena.hashing import checksum, digest
from arena.notices import counted, examples, notice
from arena.store.atomic import replacing

MAX_PIXELS = 150_000_000
DECODER_VERSION = 1
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP", "GIF")
T = TypeVar("T")


def read_listing(listing: Listing, geometry: Geometry, cache: Path | None) -> Collection:
    pixels = _decode(listing, geometry) if cache is None else _cached(listing, geometry, cache)
    images = Images(pixels, torch.tensor(listing.labels), listing.attributes)
    return Collection(images, listing.class_names, torch.tensor(listing.held_out))


def _stamp(file: Path) -> tuple[str, int, int, int]:
    require(file.exists(), f"The image {file} is missing")
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _cached(listing: Listing, geometry: Geometry, cache: Path) -> Tensor:
    # One file per folder and geometry, so an edited folder replaces its copy.
    path = cache / f"{digest(str(listing.files[0].parent), vars(geometry))}.safetensors"
    stamps = digest(DECODER_VERSION, listing.crop, list(map(_stamp, listing.files)))

    def seal(pixels: Tensor) -> str:
        return digest(stamps, pixels.shape, checksum(pixels.numpy().data))

    try:
        ((name, pixels),) = load_file(path).items()
        if name == seal(pixels):
            return pixels
    except (OSError, SafetensorError):
        pass
    pixels = _decode(listing, geometry)
    with replacing(path) as draft:
        save_file({seal(pixels): pixels}, draft)
    return pixels


def _each(files: list[Path], read: Callable[[Image.Image], T], activity: str) -> Iterator[T]:
    """Read every file, and name all that cannot be read rather than only the first."""
    faults = []
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        for file in counted(files, len(files), activity):
            try:
                with Image.open(file, formats=_FORMATS) as picture:
                    yield read(picture)
            except UnidentifiedImageError:
                faults.append(f"{file} (damaged, or not an image)")
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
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


def _decode(listing: Listing, geometry: Geometry) -> Tensor:
    count, crop = len(listing.files), listing.crop
    if geometry.size:
        require_room(count, (geometry.channels or 1, geometry.size, geometry.size))
    headers = list(_each(listing.files, _header, "Checking images"))
    sizes = [(crop, crop)] if crop else [size for size, _ in headers]
    size = geometry.size_for(sizes)
    channels = 1 if geometry.channels == 1 or all(grey for _, grey in headers) else 3
    require_room(count, (geometry.channels or channels, *size))
    if geometry.size is None and set(sizes) != {size}:
        notice(f"Scaling and centre-cropping the images to {size[0]}×{size[1]}")

    def decode(picture: Image.Image) -> np.ndarray:
        planes = planes_of(flatten_picture(picture, channels))
        if crop:
            top, left = (max(0, side - crop) // 2 for side in planes.shape[1:])
            planes = planes[:, top : top + crop, left : left + crop]
        return fit_planes(planes, size)

    pixels = np.empty((count, channels, *size), np.uint8)
    for index, image in enumerate(_each(listing.files, decode, "Decoding images")):
        pixels[index] = image
    return with_channels(torch.from_numpy(pixels), geometry.channels)

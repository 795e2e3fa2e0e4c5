"""Bringing any picture to 8-bit channels of one size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from arena.data.depth import Depth
from arena.errors import InputError, require
from arena.notices import counted

GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def picture_planes(picture: Image.Image, channels: int, depth: Depth) -> np.ndarray:
    """Return the picture as C×H×W bytes: upright, opaque on white, and grey or RGB."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)
        if picture.mode == "I":  # Pillow reads 16-bit PGM in this mode.
            require(bool(values.min() >= 0 and values.max() < 2**16), "it has over 16 bits")
            values = values.astype(np.uint16)
        return depth.to_bytes(values)[None].repeat(1 if channels == 1 else 3, axis=0)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    values = np.asarray(picture.convert("L" if channels == 1 else "RGB"))
    return depth.to_bytes(np.atleast_3d(values).transpose(2, 0, 1))


def stack_planes(stack: np.ndarray) -> np.ndarray:
    """Bring N×H×W or N×H×W×C to N×C×H×W. The shorter end is taken for the channels."""
    shape = stack.shape[1:]
    require(stack.size > 0, "there is no pixel")
    if len(shape) == 3:
        require(
            shape[0] != shape[2] or shape[0] == 1,
            f"an image of shape {shape} may have its channels first or last; give N×H×W×C with "
            "1 or 3 channels",
        )
        stack = stack if shape[0] <= shape[2] else stack.transpose(0, 3, 1, 2)
    elif len(shape) == 2:
        stack = stack[:, None]
    # A side as short as a channel axis, beside a far longer one, is a flattened image.
    short, long = sorted(stack.shape[2:]) if len(shape) in (2, 3) else (1, 1)
    if short == 1 or (short <= 4 and long >= 16 * short):
        side = math.isqrt(max(shape, default=0))
        sides = f"{side}, {side}" if side > 1 and side**2 == math.prod(shape) else "height, width"
        raise InputError(
            f"an image has shape {shape}, not a height and a width; reshape the images, as with "
            f"images.reshape(-1, {sides}), adding an axis for any channels"
        )
    return stack


def as_array(value: Any) -> np.ndarray:
    try:
        if isinstance(value, Tensor):  # numpy has no bfloat16.
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot make one array of a {type(value).__name__}: {error}") from error


def fit_planes(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scale a C×H×W image to cover `size`, and cut out the middle."""
    if image.shape[1:] == size:
        return image
    planes = map(Image.fromarray, image)
    return np.array([ImageOps.fit(p, size[::-1], Image.Resampling.BILINEAR) for p in planes])


def fit_all(images: Sequence[np.ndarray], size: tuple[int, int], channels: int | None) -> Tensor:
    pixels = np.empty((len(images), len(images[0]), *size), np.uint8)
    for index, image in enumerate(counted(images, len(images), "Scaling images")):
        pixels[index] = fit_planes(image, size)
    return with_channels(torch.from_numpy(pixels), channels)


def with_channels(pixels: Tensor, channels: int | None) -> Tensor:
    """Convert between grey and RGB. Without `channels`, images that are all grey get one."""
    have = pixels.shape[1]
    if channels is None:
        grey = have == 3 and all((part == part[:, :1]).all() for part in pixels.split(256))
        return pixels[:, :1].contiguous() if grey else pixels
    if have == channels:
        return pixels
    require({have, channels} == {1, 3}, f"Cannot turn {have} channels into {channels}")
    if have == 1:
        return pixels.repeat(1, 3, 1, 1)
    grey_images = [Image.fromarray(image.permute(1, 2, 0).numpy()).convert("L") for image in pixels]
    return torch.from_numpy(np.array(grey_images))[:, None]

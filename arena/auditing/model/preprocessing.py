"""Turning a user's preprocessing into a differentiable function from a batch to one tensor."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from arena.auditing.model.probing import Function, probed
from arena.models.copying import private_copy
from arena.seeding import stream

_GREY, _STEP = 64 / 255, 128 / 255
"""Probes stay clear of black and white, where the overshoot of a resize would be clipped."""


def batch_function(preprocess: Callable[..., Any], probe: Tensor) -> Function:
    """`preprocess` may take a batch or a PIL image, or be a Hugging Face processor."""
    if isinstance(preprocess, nn.Module):
        preprocess = private_copy(preprocess).to(probe.device).eval()
    processor = getattr(preprocess, "image_processor", preprocess)
    call = partial(_processed, processor) if hasattr(processor, "do_rescale") else preprocess

    def on_batch(x: Tensor) -> Tensor:
        return _pixel_values(call(x)).to(x.device)

    def on_each(x: Tensor) -> Tensor:
        arrays = _bytes(x).permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
        return _pixel_values([preprocess(Image.fromarray(one)) for one in arrays]).to(x.device)

    with stream("audit probe"):
        function = on_batch
        try:
            on_batch(probe.clone())
        except Exception as error:
            try:
                on_each(probe)
            except Exception:
                raise error from None
            function = on_each
        with suppress(Exception), torch.enable_grad():  # NumPy refuses a tensor with a gradient.
            if function(probe.clone().requires_grad_().clone()).requires_grad:
                return function
    return _with_gradient(function)


def _bytes(x: Tensor) -> Tensor:
    return (255 * x.detach()).round().clamp(0, 255).byte()


def _processed(processor: Any, x: Tensor) -> Any:
    """A processor expects values up to 255, unless it was told that they are scaled already."""
    takes_bytes = processor.do_rescale or np.max(getattr(processor, "image_mean", None) or 0) > 1
    return processor((_bytes(x) if takes_bytes else x.clamp(0, 1)).cpu(), return_tensors="pt")


def _pixel_values(value: Any) -> Tensor:
    if isinstance(value, Mapping):
        if "pixel_values" not in value:
            raise TypeError(f"preprocess returned no pixel_values, only {', '.join(value)}")
        value = value["pixel_values"]
    if isinstance(value, list | tuple) and not np.isscalar(value[0]):
        return torch.stack([_pixel_values(one) for one in value])
    tensor = value if isinstance(value, Tensor) else torch.tensor(np.ascontiguousarray(value))
    return tensor.float() if tensor.is_floating_point() else tensor


def _with_gradient(function: Function) -> Function:
    """The values stay the function's own. The gradient is that of its measured linear part."""

    @cache
    def factors(shape: torch.Size, device: torch.device) -> list[Tensor]:
        """Resizing, cropping and normalising act on colours, rows and columns separately."""

        def response(mask: Tensor) -> Tensor:
            return probed(function, _GREY + _STEP * mask.expand(len(mask), *shape)).float()

        dark, bright = (response(torch.full((1, 1, 1, 1), on, device=device)) for on in (0.0, 1.0))
        row, column = dark.shape[2] // 2, dark.shape[3] // 2
        gain = (bright - dark)[0, :, row, column]
        colour, every = int(gain.abs().argmax()), slice(None)
        lines: list[tuple[int | slice, ...]]
        lines = [(every, row, column), (colour, every, column), (colour, row, every)]
        found = []
        for axis, line in enumerate(lines):
            sides = [side if other == axis else 1 for other, side in enumerate(shape)]
            masks = torch.eye(shape[axis], device=device).view(-1, *sides).split(16)
            seen = [(response(some) - dark)[:, *line].clone() for some in masks]
            found.append(torch.cat(seen) / (gain[colour] if axis else _STEP))
        return [factor.nan_to_num(0, 0, 0) for factor in found]

    def differentiable(x: Tensor) -> Tensor:
        y = function(x.detach())
        if not x.requires_grad or y.ndim != 4 or not y.is_floating_point():
            return y
        colours, rows, columns = factors(x.shape[1:], x.device)
        return y + torch.einsum("nchw,cd->ndhw", rows.T @ (x - x.detach()) @ columns, colours)

    return differentiable

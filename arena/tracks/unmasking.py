"""Taking off the steps of a defense that only disguise, so that an attack meets what is left.

A step is whatever happens between the model's own layers: a `release`, a layer or a hook that a
defense added, or the way from the image to the client when a `release` encodes it again.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from arena.api.model import Normalize, evaluating
from arena.scoring.disguises import disguise_in
from arena.seeding import stream
from arena.training.deployment import Sender

Visit = Callable[[int, Tensor, bool], Tensor]
"""It gets a tensor, its number in the pass, and whether a step ends in it. It may replace it."""
PROBES, _FEWEST_PROBES, _VALUES = 16, 4, 2**18
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def unmasked(send: Sender, images: Tensor) -> Iterator[bool]:
    """Inside the block, `send` and its client lack their disguises. Tell whether they had any.

    Noise stands in for what such a step really destroys, in these `images`.
    """
    some = images[: max(_FEWEST_PROBES, min(PROBES, _VALUES // images[0].numel()))]
    with ExitStack() as stack:
        found = False
        for sender in (module for module in send.modules() if type(module) is Sender):
            with evaluating(sender), torch.no_grad(), stream("disguises"):
                disguises = _Disguises(sender, some)
            if disguises.found:
                stack.enter_context(_visiting(sender, disguises.take_off))
                found = True
        yield found


class _Disguises:
    def __init__(self, sender: Sender, images: Tensor) -> None:
        self.sender, self.images = sender, images
        self.found: dict[int, tuple[int, Tensor]] = {}
        """By the number of its result, each has the number of its input and a noise's spectrum."""
        self.inputs: dict[int, Tensor] = {}
        self.generators = [
            (holder, name, copy.deepcopy(value))
            for holder in (*sender.parts, *sender.modules())
            for name, value in vars(holder).items()
            if isinstance(value, _GENERATORS)
        ]
        seen: list[Tensor] = []
        for end in self._trace(seen, 0, {}):
            if torch.equal(seen[end], seen[end - 1]):
                continue
            for start in dict.fromkeys((end - 1, 0)):
                if (spectrum := self._judge(seen, start, end)) is not None:
                    self.found[end] = start, spectrum.to(images.device)
                    self._trace(seen := [], 0, {})
                    break

    def take_off(self, number: int, tensor: Tensor, ends_step: bool) -> Tensor:
        start, spectrum = self.found.get(number, (-1, tensor))
        if start >= 0 and self.inputs[start].shape == tensor.shape:
            tensor = self.inputs[start].clone()
            if spectrum.any():
                white = torch.fft.fft2(torch.randn_like(_as_map(tensor), dtype=torch.float32))
                tensor += torch.fft.ifft2(white * spectrum).real.reshape_as(tensor)
        if any(number == start for start, _ in self.found.values()):
            self.inputs[number] = tensor.clone()  # The step may work in place.
        return tensor

    def _judge(self, seen: list[Tensor], start: int, end: int) -> Tensor | None:
        before = seen[start]
        if before.shape != seen[end].shape or not before.is_floating_point():
            return None

        def step(draw: int, probe: Tensor) -> Tensor:
            trace: list[Tensor] = []
            with suppress(Exception):  # A step that fails on a probe is not undone by it.
                self._trace(trace, draw, {start: probe.reshape_as(before).to(before)})
            if len(trace) <= end or trace[end].shape != before.shape:
                return torch.full_like(probe, torch.nan)
            return _as_map(trace[end]).float().cpu()

        return disguise_in(partial(step, 0), partial(step, 1), _as_map(before).float().cpu())

    def _trace(self, seen: list[Tensor], draw: int, given: dict[int, Tensor]) -> list[int]:
        """Add every tensor of one pass to `seen`, and return the numbers that end a step."""
        ends = []

        def record(number: int, tensor: Tensor, ends_step: bool) -> Tensor:
            seen.append(given.get(number, self.take_off(number, tensor, ends_step)))
            ends.extend([number] * (ends_step and number > 0))
            return seen[-1].clone()

        for holder, name, generator in self.generators if draw == 0 else ():
            setattr(holder, name, copy.deepcopy(generator))
        with stream("disguises", draw), _visiting(self.sender, record):
            self.sender(self.images)
        return ends


def _as_map(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.reshape(len(tensor), 1, -1, tensor.shape[-1])


@contextmanager
def _visiting(sender: Sender, visit: Visit) -> Iterator[None]:
    """Show `visit` what enters and leaves each layer, in each call of the sender or its client."""
    depth = number = 0

    def pass_on(ends_step: bool, value: Any) -> Any:
        nonlocal number
        if not (depth and isinstance(value, Tensor)):
            return value
        number += 1
        return visit(number - 1, value, ends_step)

    def enter(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal depth, number
        depth += 1
        if depth == 1:
            number = 0
            # The client alone must number its tensors as it does inside the sender.
            args = args if module is sender else before(module, args)
        return before(module, args)

    def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (pass_on(True, args[0]), *args[1:]) if args else args

    def after(ends_step: bool, module: nn.Module, args: Any, output: Any) -> Any:
        return pass_on(ends_step, output)

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        nonlocal depth
        output, depth = pass_on(True, output), depth - 1
        return output

    # A `release` may encode with a copy of the client.
    held = [value for part in sender.parts for value in vars(part).values()]
    clients = [sender.client]
    clients += [one for one in held if _holds(one, Normalize) and str(one) == str(sender.client)]
    layers = {layer for client in clients for layer in _layers(client)} | {sender.released}
    with ExitStack() as stack:
        for layer in layers:
            hook = partial(after, _is_added(layer))
            stack.enter_context(layer.register_forward_pre_hook(before))
            stack.enter_context(layer.register_forward_hook(hook, prepend=True))
        for whole in (sender, sender.client):
            stack.enter_context(whole.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(whole.register_forward_hook(leave, always_call=True))
        yield


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    wraps = any(_holds(child, Normalize) for child in module.children())
    if wraps or isinstance(module, nn.Sequential | nn.ModuleList):
        for child in module.children():
            yield from _layers(child)
    else:
        yield module


def _is_added(layer: nn.Module) -> bool:
    """Tell whether the layer is someone's own code, and no part of a network that learns."""
    ours = type(layer).__module__.startswith(("torch.", "arena."))
    return not (ours or _holds(layer, nn.Conv2d | nn.Linear))


def _holds(value: object, kind: Any) -> bool:
    return isinstance(value, nn.Module) and any(isinstance(m, kind) for m in value.modules())

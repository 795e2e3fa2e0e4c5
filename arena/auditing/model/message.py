"""What a layer or a model returns, as the one tensor that defenses and attacks take."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from arena.auditing.model.orders import find_orders, is_shuffled
from arena.auditing.model.outputs import Outputs, as_floats, image_axes
from arena.auditing.model.probing import probed
from arena.seeding import stream

_FEW_VALUES = 10
"""A tensor this small, such as a loss or a list of top classes, holds no picture."""


class Message:
    """One tensor keeps its shape, and several form one row. Tokens are put back in order.

    The attacker can undo an order that is sent, so it is undone before any defense: noise on the
    indices would otherwise pass for protection.
    """

    def __init__(
        self, send: Callable[[Tensor], Outputs], probe: Tensor, aspect: float | None = None
    ) -> None:
        """Only a layer has an `aspect`. Its channels go first, and its constants are dropped."""
        self.send, self.probe = send, probe
        whole, self.fewer = probed(send, probe), probed(send, probe[1:])
        self.axes = {
            name: _axis_order(whole[name].shape, axis, aspect)
            for name, axis in image_axes(whole, self.fewer).items()
        }
        self.found = found = self._turned(whole)
        self.orders = find_orders(lambda x: self._turned(send(x)), probe, found, self.axes)
        self.indices = {order.index for order in self.orders.values()}
        names = [name for name in self.axes if name not in self.indices]
        if aspect is not None:
            varied = [n for n in names if found[n][0].numel() == 1 or _varies(found[n])]
            names = varied or names[:1]
        self.shapes = {name: self._part(found, name).shape[1:] for name in names}

    def _turned(self, found: Outputs) -> Outputs:
        return {n: x.permute(self.axes[n]) if n in self.axes else x for n, x in found.items()}

    def _part(self, found: Outputs, name: str) -> Tensor:
        part = as_floats(found[name]).to(self.probe.device)
        return self.orders[name].restored(found, part) if name in self.orders else part

    def __call__(self, x: Tensor) -> Tensor:
        found = self._turned(self.send(x))
        parts = [self._part(found, name) for name in self.shapes]
        if len(parts) == 1 and parts[0].ndim > 1:
            return parts[0]
        return torch.cat([part.reshape(len(x), -1) for part in parts], 1)

    def parts(self, z: Tensor) -> Outputs:
        rows = z.flatten(1).split([shape.numel() for shape in self.shapes.values()], 1)
        pairs = zip(self.shapes.items(), rows, strict=True)
        return {name: row.reshape(len(z), *shape) for (name, shape), row in pairs}

    def in_place_of(self, z: Tensor, own: Outputs) -> Outputs:
        """Split `z` into the layer's tensors, with the tokens in the order that `own` states."""
        parts = self.parts(z)
        for name in self.orders.keys() & parts.keys():
            parts[name] = self.orders[name].shuffled(self._turned(own), parts[name])
        back = {n: [self.axes[n].index(axis) for axis in range(x.ndim)] for n, x in parts.items()}
        return {name: part.permute(back[name]).contiguous() for name, part in parts.items()}

    @property
    def has_gaps(self) -> bool:
        """A message has gaps if only some of its tokens are sent."""
        return any(shape != self.found[name].shape[1:] for name, shape in self.shapes.items())

    def notes(self, cut: str) -> Iterator[str]:
        for name, order in self.orders.items():
            yield (
                f"{dotted(cut, order.index)} gives the order of the tokens in {dotted(cut, name)}, "
                "so they are attacked in their places"
            )

    @torch.no_grad()
    def doubts(self, cut: str) -> Iterator[str]:
        """Name the tensors that are sent in a form that no attack can read."""
        with stream("audit probe", "again"):
            again = self._turned(self.send(self.probe))
        for name, part in self.found.items():
            what = dotted(cut, name)
            if name in self.indices or name in self.orders:
                continue
            if name not in self.axes:
                same = name in self.fewer and torch.equal(part, self.fewer[name])
                if part.numel() > _FEW_VALUES and not same:
                    yield f"{what} has no axis of images, so no attack read it (return it by image)"
            elif part.dtype in (torch.int32, torch.int64):
                restates = any(part.shape == self.found[index].shape for index in self.indices)
                if part[0].numel() > _FEW_VALUES and _varies(part) and not restates:
                    yield (
                        f"{what} holds codes or indices, which the attacks took for amounts "
                        "(cut where they have been looked up)"
                    )
            elif is_shuffled(as_floats(part), as_floats(again[name])):
                yield (
                    f"the tokens of {what} come in a random order, which no attack undid "
                    "(cut before they are shuffled)"
                )


def dotted(*names: str) -> str:
    return ".".join(filter(None, names))


def _varies(part: Tensor) -> bool:
    return bool((as_floats(part) != as_floats(part[:1])).any())


def _axis_order(shape: Sequence[int], batch: int, aspect: float | None) -> list[int]:
    """Images come first, then channels, whichever way round the layer has them."""
    order = [batch, *(axis for axis in range(len(shape)) if axis != batch)]
    if len(order) == 4 and aspect is not None and all(shape):
        first, second, third = (shape[axis] for axis in order[1:])
        if abs(math.log(first / second / aspect)) < abs(math.log(second / third / aspect)) - 0.2:
            return [order[0], order[3], order[1], order[2]]
    return order

"""Running any nn.Module up to a named layer and on from it, by hooks."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from arena.auditing.model.memo import new_memo
from arena.auditing.model.outputs import Outputs, as_floats, image_axes, tensors_in, with_tensors
from arena.auditing.model.probing import Function, Stop, probed
from arena.hashing import checksum, digest
from arena.seeding import generator, stream

_PROBES = 3


class Subject:
    """A subject is a frozen model with its preprocessing, which takes images like `probe`."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, preprocess: Function, probe: Tensor) -> None:
        self.model, self.preprocess, self.probe = model, preprocess, probe[:_PROBES]
        self.layers = {
            name: layer
            for name, layer in model.named_modules()
            if name and not isinstance(layer, torch.jit.ScriptModule)  # Those take no hooks.
        }
        self.calls = dict.fromkeys(self.layers.values(), 0)
        self.memo = new_memo()
        linear: dict[str, Tensor] = {}

        def count(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            self.calls[layer] += 1
            is_head = hasattr(layer, "out_features") or isinstance(layer, nn.Conv2d)
            if is_head and isinstance(output, Tensor) and output[0].squeeze().ndim <= 1:
                linear[name] = as_floats(output).flatten().clone()

        with ExitStack() as hooks, stream("audit probe"):
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(count, name)))
            self.input = preprocess(self.probe.clone())
            whole = self._forward(self.input.clone())
        self.axes = image_axes(whole, probed(self.run, self.probe[1:]))
        self.outputs = self.by_image(whole)
        self.heads = {
            name: layer
            for layer, made in linear.items()
            for name, output in self.outputs.items()
            if torch.equal(made, as_floats(output).flatten().to(made.device))
        }

    def by_image(self, outputs: Outputs) -> Outputs:
        """This keeps the outputs that have a part for each image, and puts the images first."""
        device = self.probe.device
        return {name: outputs[name].movedim(axis, 0).to(device) for name, axis in self.axes.items()}

    def _forward(self, x: Tensor) -> Outputs:
        # Reentrant checkpointing only saves memory, and it hides the gradient from attacks.
        with patch.object(CheckpointFunction, "apply", lambda run, _, *inputs: run(*inputs)):
            return tensors_in(self.model(x))

    def run(self, x: Tensor) -> Outputs:
        return self._forward(self.preprocess(x.clone()))

    def output_of(self, layer: nn.Module, x: Tensor) -> Outputs:
        caught = []

        def catch(layer: nn.Module, inputs: Any, output: Any) -> None:
            if not (found := tensors_in(output)):
                raise TypeError(f"expected a tensor as output, not {type(output).__name__}")
            caught.append(found)
            raise Stop

        with layer.register_forward_hook(catch), suppress(Stop):
            self.run(x)
        return caught[0]

    @torch.no_grad()
    def entering(self, x: Tensor) -> Tensor:
        """Return what the first layer with weights gets, since a model may scale or crop too."""
        found = [self.preprocess(x.clone()), x]

        def catch(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            found[:0] = inputs[:1]
            raise Stop

        with ExitStack() as hooks, suppress(Stop, Exception):  # A model may refuse a blank image.
            for layer in self.layers.values():
                if list(layer.parameters(recurse=False)):
                    hooks.enter_context(layer.register_forward_pre_hook(catch))
            self.model(found[0].clone())
        pictures = (z for z in found if isinstance(z, Tensor) and z.ndim == 4 and len(z) == len(x))
        return next((z.real.float() for z in pictures if min(z.shape[2:]) >= 4), x)

    def continue_from(
        self, layer: nn.Module, swap: Callable[[Outputs], Outputs], filler: Tensor
    ) -> Outputs:
        """Run the model on `filler`, while `swap` replaces the tensors that the layer returns."""
        with layer.register_forward_hook(lambda _, __, z: with_tensors(z, swap(tensors_in(z)))):
            return self._forward(filler.clone())

    @torch.no_grad()
    def served_by(self, layer: nn.Module) -> dict[str, bool]:
        """Tell for each output whether this layer alone decides it."""
        sent = {name: as_floats(z) for name, z in probed(self.output_of, layer, self.probe).items()}

        def finish(filler: Tensor) -> Outputs:
            # Later layers may be random, and must draw the same whatever the earlier ones drew.
            with stream("audit probe"), ExitStack() as stack:
                reseed = stream("audit probe")
                stack.enter_context(
                    layer.register_forward_hook(lambda *_: stack.enter_context(reseed))
                )
                outputs = self.continue_from(layer, lambda _: sent, filler)
                return {name: as_floats(x) for name, x in outputs.items()}

        others = []
        with suppress(Exception):  # Some layers refuse NaN.
            # NaN survives any path around the cut, even one that is multiplied by zero.
            others.append(finish(torch.full_like(self.input, math.nan)))
        if others and others[0] and all(x.isnan().any() for x in others[0].values()):
            return dict.fromkeys(others[0], False)
        # Another image shows the paths that swallow NaN, such as a comparison.
        others.append(finish(self.input.roll(1, 0)))
        true, again = finish(self.input), finish(self.input)

        def is_kept(name: str, other: Outputs) -> bool:
            if name not in other or other[name].shape != true[name].shape:
                return False
            if not _same(true[name], again.get(name)):  # It has a generator of its own.
                return bool(other[name].isfinite().all())
            return _same(true[name], other[name])

        served = {name: all(is_kept(name, other) for other in others) for name in true}
        # The first output speaks for the model, unless it is the same for every image.
        varied = [name for name, x in self.outputs.items() if (x != x[:1]).any()]
        constant = [name for name, kept in served.items() if kept and name not in varied]
        return dict(sorted(served.items(), key=lambda pair: pair[0] in constant))

    @cached_property
    @torch.no_grad()
    def fingerprint(self) -> str:
        """The hash covers outputs as well as weights and layers, since forward() may be edited."""
        noise = torch.rand(self.probe[:1].shape, generator=generator("audit probe"))
        probe = torch.cat([self.probe, noise.to(self.probe)])
        with stream("audit probe"):
            shown = {"input": self.preprocess(probe.clone()), "output": self.run(probe)}
        found = tensors_in(shown | {"weights": self.model.state_dict()})
        architecture = re.sub(r"0x[0-9a-f]+", "", repr(self.model))
        return digest(architecture, {name: tensor_hash(x) for name, x in found.items()})


def tensor_hash(tensor: Tensor) -> str:
    tensor = as_floats(tensor.detach()).cpu().contiguous()
    return digest(list(tensor.shape), checksum(tensor.numpy().tobytes()))


def _same(a: Tensor, b: Tensor | None) -> bool:
    if b is None or a.shape != b.shape:
        return False
    scale = float(a.nan_to_num(0, 0, 0).abs().max()) if a.numel() else 0.0
    return torch.allclose(b, a, 1e-3, 1e-3 * scale, equal_nan=True)

"""Cutting a model at a named layer, or at what it returns."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.api.model import Model, SplitModel
from arena.auditing.model.layouts import find_layout, find_stack
from arena.auditing.model.memo import remembering
from arena.auditing.model.message import Message, dotted
from arena.auditing.model.outputs import as_floats, within
from arena.auditing.model.probing import Function, probed
from arena.auditing.model.subject import Subject, tensor_hash
from arena.auditing.model.utility import Clues, Reading, kind_named
from arena.errors import InputError, explain, require, unknown
from arena.hashing import digest
from arena.seeding import generator, stream

OUTPUT = "output"
SEARCH_SECONDS = 15


class Half(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        # A single image is doubled, since a model's squeeze() would drop a batch axis of one.
        return self.function(torch.cat([x, x]))[:1] if len(x) == 1 else self.function(x)


@dataclass(frozen=True, eq=False)
class Cut(Model):
    name: str
    client: Function
    server: Function
    """The server maps what is sent to the output that `reading` names."""
    probe: Tensor
    model_hash: str
    reading: Reading | None = None
    notes: Sequence[str] = ()
    doubts: tuple[str, ...] = ()
    """These say why the attacks may find less than the cut gives away."""
    shapes: Sequence[torch.Size] = ()
    """Each tensor that is sent has one of these shapes, for one image."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        return [Half(self.client), Half(self.server)]

    def head(self, features: int, classes: int) -> Sequence[nn.Module]:
        return [nn.Identity()]

    @cached_property
    def halves(self) -> SplitModel:
        return SplitModel(self, 1, tuple(self.probe.shape[1:]), 0, self.probe.device)

    @cached_property
    def sample(self) -> Tensor:
        return probed(self.client, self.probe)

    @cached_property
    def layout(self) -> Function | None:
        if len(self.shapes) > 1 and not self.sample.is_complex():
            return find_stack(self.client, self.probe[:2], self.shapes)
        return find_layout(self.client, self.probe[:2])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.model_hash, self.name, tensor_hash(self.sample), repr(self.reading))

    @cached_property
    @torch.enable_grad()
    def has_gradient(self) -> bool:
        with stream("audit probe"):
            return self.client(self.probe[:2].clone().requires_grad_()).requires_grad


def control_cut(probe: Tensor) -> Cut:
    """This cut leaks everything: it only turns each 2×2 block of pixels by a fixed matrix."""
    colours, height, width = probe.shape[1:]
    draws = torch.randn(4 * colours, 4 * colours, generator=generator("audit control"))
    kernel = torch.linalg.qr(draws).Q.reshape(-1, colours, 2, 2).to(probe.device)

    def client(x: Tensor) -> Tensor:
        return F.conv2d(F.pad(4 * x - 2, (0, width % 2, 0, height % 2)), kernel, stride=2)

    return Cut("the control", client, lambda z: z, probe, "")


def cut_at(
    subject: Subject,
    name: str,
    classes: int = 0,
    attributes: int = 0,
    prefix: str = "",
    agreement_of: str | None = None,
) -> Cut:
    """`name` may begin with the `prefix` of a wrapper that the model came in."""
    if name not in subject.layers and prefix and f"{name}.".startswith(prefix):
        inner = name[len(prefix) :] or OUTPUT
        return replace(cut_at(subject, inner, classes, attributes, "", agreement_of), name=name)
    declared = getattr(subject.model, "num_classes", 0)
    clues = Clues(classes, declared, attributes, subject.heads, kind_named(agreement_of))
    if name not in subject.layers and name.partition(".")[0] == OUTPUT:
        return _at_output(subject, name, clues)
    require(bool(subject.layers), f"The model has no named layers; try --cut {OUTPUT}")
    if name not in subject.layers:
        mistake = str(unknown("layer", name, subject.layers)).partition(" Choices:")[0]
        raise InputError(f"{mistake} {_valid_cuts(subject, clues)}")
    served = _served(subject, subject.layers[name], clues)
    if isinstance(served, str):
        raise InputError(f"Cannot cut at {name}: {served}. {_valid_cuts(subject, clues)}")
    return _at_layer(subject, name, served, clues)


def _served(subject: Subject, layer: nn.Module, clues: Clues) -> dict[str, bool] | str:
    """Say which outputs the layer alone decides, or why the model cannot be cut there."""
    if subject.calls[layer] != 1:
        return f"it runs {subject.calls[layer]} times in a forward pass"
    try:
        served = subject.served_by(layer)
    except Exception as error:
        return f"its output cannot stand in for the input ({explain(error)})"
    reading = clues.reading(subject.outputs, is_sent=False)
    main = [*list(served)[:1], *([reading.name] if reading else [])]
    if served and not any(served.get(name) for name in main):
        return "a skip connection crosses it, so its output is not all that would be sent"
    return served


def _valid_cuts(subject: Subject, clues: Clues) -> str:
    deadline, valid, late = time.monotonic() + SEARCH_SECONDS, set(), False
    for name in sorted(subject.layers, key=lambda name: name.count(".")):
        if late := time.monotonic() > deadline:
            break
        if not isinstance(_served(subject, subject.layers[name], clues), str):
            valid.add(name)
    listed = [name for name in subject.layers if name in valid] + _output_cuts(subject)
    return f"Valid cuts{' include' if late else ''}: {', '.join(listed) or '(none)'}"


def _output_cuts(subject: Subject) -> list[str]:
    keyed = [f"{OUTPUT}.{name}" for name in subject.outputs if name]
    return [OUTPUT] * bool(subject.outputs) + keyed


def _at_layer(subject: Subject, name: str, served: dict[str, bool], clues: Clues) -> Cut:
    layer, notes = subject.layers[name], []
    aspect = subject.input.shape[-2] / subject.input.shape[-1]
    message = Message(partial(subject.output_of, layer), subject.probe, aspect)
    require(bool(message.shapes), f"Cannot cut at {name}: its output has no axis of images")
    reading = clues.reading({n: x for n, x in subject.outputs.items() if served.get(n)}, False)
    if around := [f"{OUTPUT}.{key}" for key, kept in served.items() if not kept]:
        notes.append(
            f"{', '.join(around)} does not pass through {name}; if it is sent, audit it too"
        )
    if message.has_gaps:
        reading = None
        notes.append(f"{name} sends only some of its tokens, so agreement is unknown")
    elif reading is None:
        notes.append("No output of the model has a part for each image, so agreement is unknown")
    elif len(subject.outputs) > 1 or (reading.kind == "neighbours" and subject.heads):
        notes.append(
            f"Agreement is read from {dotted(OUTPUT, reading.name)}, by its {reading.kind}"
        )
    if not served:
        notes.append(f"The model returns no tensor, so a path around {name} would go unnoticed")

    def server(z: Tensor) -> Tensor:
        if reading is None:
            return z
        filler = subject.input[:1].expand(len(z), *subject.input.shape[1:])
        outputs = subject.continue_from(layer, partial(message.in_place_of, z), filler)
        return as_floats(subject.by_image(outputs)[reading.name]).reshape(len(z), -1)

    remembered = remembering(server, probed(message, subject.probe), subject.memo)
    return _cut(subject, name, name, message, remembered, reading, notes)


def _at_output(subject: Subject, name: str, clues: Clues) -> Cut:
    key = name.partition(".")[2]
    if not within(subject.outputs, key):
        raise unknown("output with a part for each image:", name, _output_cuts(subject))
    message = Message(lambda x: within(subject.run(x), key), subject.probe)
    reading = clues.reading({n: subject.outputs[n] for n in message.shapes}, is_sent=True)
    assert reading is not None

    def server(z: Tensor) -> Tensor:
        return message.parts(z)[reading.name].reshape(len(z), -1)

    return _cut(subject, name, OUTPUT, message, server, reading, [])


def _cut(
    subject: Subject,
    name: str,
    source: str,
    message: Message,
    server: Function,
    reading: Reading | None,
    notes: Sequence[str],
) -> Cut:
    """Notes and doubts name the message's tensors as members of `source`."""

    def client(x: Tensor) -> Tensor:  # deepcopy shares a function, but would copy a Message.
        return message(x)

    return Cut(
        name,
        remembering(client, subject.probe, subject.memo),
        server,
        subject.probe,
        subject.fingerprint,
        reading,
        notes=[*notes, *message.notes(source)],
        doubts=tuple(message.doubts(source)),
        shapes=list(message.shapes.values()),
    )

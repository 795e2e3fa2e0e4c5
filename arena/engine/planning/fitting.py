"""Refusing a trained model that does not fit the board's images and classes."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena.data.splits import Splits
from arena.errors import InputError, explain, require
from arena.models.copying import private_copy
from arena.notices import examples
from arena.plugins.trained import TrainedModel
from arena.seeding import stream
from arena.training.deployment import in_batches, passes_gradient

FEWEST_IMAGES, MOST_IMAGES, IMAGES_PER_CLASS = 200, 1000, 20
TRIED_IMAGES, LARGEST_SIDE = 96, 256
GOOD_ENOUGH, CLEAR_GAIN = 0.8, 0.25
_ROLES = "arena export --roles --to DIR writes the images and labels that it must take"
Function = Callable[[Tensor], Tensor]


def check_fit(entry: TrainedModel, splits: Splits) -> None:
    """Only private images are used, which the model may have trained on."""
    count = min(MOST_IMAGES, max(FEWEST_IMAGES, IMAGES_PER_CLASS * splits.classes()))
    data, (client, server) = splits["private"][:count], private_copy(entry.halves.value).children()

    def classify(x: Tensor) -> Tensor:
        return server(client(x.clone()))  # type: ignore[no-any-return]

    with stream("fitting"):
        try:
            _check_halves(client, server, data[:3].floats(), splits.classes())
            with torch.no_grad():
                answers = in_batches(classify, data.floats()).argmax(1)
        except InputError:
            raise
        except Exception as error:
            shape = "×".join(map(str, data.shape))
            raise InputError(
                f"it cannot take batches of this board's images, which are {shape}. Set data.size "
                f"and data.channels, or resize in the client; {_ROLES}. {explain(error)}"
            ) from error
        _check_order(answers, data.labels, splits.class_names)
        tried = data[:TRIED_IMAGES]
        _check_form(classify, tried.floats(), tried.labels, answers[:TRIED_IMAGES])


@torch.enable_grad()
def _check_halves(client: nn.Module, server: nn.Module, x: Tensor, classes: int) -> None:
    z = client(x.requires_grad_().clone())
    require(
        isinstance(z, Tensor) and z.ndim > 1 and len(z) == len(x),
        f"the client must return one tensor with a row for each image, not {_described(z)}",
    )
    require(
        z.dtype == torch.float32,
        f"the client sends {z.dtype}. Return the same values as float32, and declare their size, "
        "as in trained(model=..., bits_per_value=8)",
    )
    sent = z.detach().requires_grad_()
    with stream("server"):
        logits = server(sent.clone())
    require(
        isinstance(logits, Tensor) and logits.shape[:1] == x.shape[:1] and logits[0].ndim == 1,
        f"the server must return a row of logits for each image, not {_described(logits)}",
    )
    require(
        logits.shape[1] == classes,
        f"it has {logits.shape[1]} classes, and this board has {classes}; {_ROLES}",
    )
    require(bool(logits.isfinite().all()), "its outputs are not finite")
    for half, given, made in (("client", x, z), ("server", sent, logits)):
        require(
            passes_gradient(given, made),
            f"no gradient passes the {half}, which would blind attacks while hiding nothing. Leave "
            "out no_grad and detach, and pass any rounding straight through, in eval mode too: "
            "changed.detach() + (z - z.detach())",
        )
    client(1 - x.detach())
    with stream("server"):
        require(
            torch.allclose(server(sent.clone()), logits, 1e-3, 1e-4),
            "the server's answer depends on more than the client's message, such as state that "
            "the two share. Send all that it needs",
        )


def _described(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _check_order(answers: Tensor, labels: Tensor, names: tuple[str, ...]) -> None:
    """An order that is found on one half of the images must also prove itself on the other."""
    counts = torch.zeros(2, len(names), len(names))
    halves = (torch.arange(len(labels)) >= len(labels) // 2).long()
    counts.index_put_((halves, labels, answers), torch.ones(len(labels)), accumulate=True)
    reordered = right = total = 0.0
    for own, other in (counts, counts.flip(0)):
        moved, outputs = _moved(own)
        reordered += other[moved, outputs].sum().item()
        right += other[moved, moved].sum().item()
        total += other[moved].sum().item()
    learnt = total * (1 + 2 / len(names)) / 3  # This is a third of the way from chance to all.
    if reordered > max(learnt, 2 * right, right + 3 * math.sqrt(reordered + right)):
        pairs = zip(*(part.tolist() for part in _moved(counts.sum(0))), strict=True)
        found = [f"output {output} for {names[label]} (label {label})" for label, output in pairs]
        raise InputError(
            f"its classes are in another order than the board's: it gives {examples(found)}. "
            f"Reorder its logits; {_ROLES}"
        )


def _moved(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the classes that the best order moves, and the outputs that then stand for them."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    ties = torch.eye(len(counts)) / (2 * len(counts))
    labels, outputs = map(torch.as_tensor, linear_sum_assignment(counts + ties, maximize=True))
    return labels[labels != outputs], outputs[labels != outputs]


@torch.no_grad()
def _check_form(classify: Function, x: Tensor, labels: Tensor, answers: Tensor) -> None:
    """A model that pools takes any size without an error, and any model takes any range."""
    plain = (answers == labels).double().mean().item()
    if plain >= GOOD_ENOUGH:
        return
    scores = {}
    for form, change in _other_forms(x):
        with suppress(Exception):  # Most models take only one size.
            found = in_batches(classify, change(x)).argmax(1)
            scores[form] = (found == labels).double().mean().item()
    best = max(scores, key=scores.__getitem__, default="")
    if scores.get(best, 0) > plain + max(CLEAR_GAIN, 2 / math.sqrt(len(x))):
        raise InputError(
            f"it gets {plain:.0%} of some private images right, and {scores[best]:.0%} if they are "
            f"{best}. The client must take images of {x.shape[2]}×{x.shape[3]} in [0, 1], and do "
            f"any resizing and normalising itself; {_ROLES}"
        )


def _other_forms(x: Tensor) -> Iterator[tuple[str, Function]]:
    yield "from 0 to 255", lambda x: 255 * x
    yield "from -1 to 1", lambda x: 2 * x - 1
    yield "normalised", lambda x: (x - x.mean((0, 2, 3), True)) / x.std((0, 2, 3), keepdim=True)
    for factor in (0.5, 2, 4):
        height, width = (round(factor * side) for side in x.shape[2:])
        if max(height, width) <= LARGEST_SIDE:
            resize = partial(F.interpolate, size=(height, width), mode="bilinear", antialias=True)
            yield f"resized to {height}×{width}", resize

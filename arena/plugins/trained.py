"""The entry for a split model that its user trained with her own code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from arena.api.defense import Defense, Phase, overrides, parts, shapes_training
from arena.errors import InputError, explain, require
from arena.hashing import checksum
from arena.models.copying import private_copy, unwrapped
from arena.plugins.description import Described, Describer
from arena.plugins.importing import function_named
from arena.plugins.registry import name_of, register
from arena.seeding import stream

_OF_EVERY_LAYER = frozenset(vars(nn.Module()))


@register("trained", version=1)
@dataclass
class TrainedModel(Defense):
    """Enter a split model that was trained elsewhere, as `module:function` or as two modules.

    Source: your own training, on the images of `arena export --roles`
    Against: whatever it was trained against; it plays the tracks that need no training
    Cost: no training
    """

    model: Any = None
    name: str | None = None
    bits_per_value: float | None = None
    values_per_code: int = 1

    def __post_init__(self) -> None:
        reference = self.model if isinstance(self.model, str) else "from Python"
        hers = nn.ModuleList(unwrapped(half)[0] for half in _halves(self.model))
        # The copy keeps the weights that were hashed, even if hers go on training.
        halves = private_copy(hers).cpu().float().eval()
        title = " ".join(filter(None, ["model", reference, self.name]))
        self.halves = Described(title, halves, _outline(halves, describe := Describer()), describe)
        if not isinstance(self.model, str):
            self.model = self.halves

    def plan(self, phases: list[Phase]) -> list[Phase]:
        members = parts(phases[-1].defense)
        given = [part for part in members if isinstance(part, TrainedModel)]
        require(len(given) == 1, "a sum can hold only one trained model")
        for part in members:
            require(
                part is given[0] or not (shapes_training(part) or overrides(part, "plan")),
                f"{name_of(type(part))} changes the training, and this model is trained already. "
                "Add only defenses that act after training, such as laplace",
            )
        return phases


def trained_part(defense: Defense) -> TrainedModel | None:
    return next((part for part in parts(defense) if isinstance(part, TrainedModel)), None)


def _halves(model: Any) -> list[nn.Module]:
    if isinstance(model, Described):  # `dataclasses.replace` hands back what was made here.
        return list(model.value)
    require(model is not None, 'name your function, as in trained(model="my_model:load")')
    source = "model must be"
    if isinstance(model, str):
        location, _, name = model.rpartition(":")
        # A file that is loaded by its path runs the very text that is hashed and sent to workers.
        is_here = location.isidentifier() and Path(f"{location}.py").is_file()
        source = f"{model} must return"
        model = function_named(f"{location}.py:{name}" if is_here else model)
    if callable(model) and not isinstance(model, nn.Module):
        try:
            with stream("trained"):
                model = model()
        except Exception as error:
            raise InputError(f"Cannot build the model: {explain(error)}") from error
    found = list(model) if isinstance(model, tuple | list) else [model]
    require(
        len(found) == 2 and all(isinstance(half, nn.Module) for half in found),
        f"{source} (client, server), two nn.Modules, and not "
        f"{', '.join(type(one).__name__ for one in found[:4]) or 'nothing'}",
    )
    return found


def _outline(halves: nn.Module, describe: Describer) -> Any:
    """Describe the weights, the layers' code and settings, and their hooks."""
    layers = []
    for name, layer in halves.named_modules():
        own = {key: value for key, value in vars(layer).items() if key not in _OF_EVERY_LAYER}
        kind: Any = type(layer)
        if kind.__module__.startswith("torch."):  # A traced layer keeps its whole graph in itself.
            kind = kind.__name__, vars(layer).get("_code")
            own = {key: value for key, value in own.items() if _is_setting(key, value)}
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        layers.append([name, describe([kind, own, hooks], frozenset({id(layer), id(halves)}))])
    weights = [*halves.named_parameters(), *halves.named_buffers()]
    return [layers, [[name, _hashed(name, weight)] for name, weight in weights]]


def _is_setting(key: str, value: Any) -> bool:
    is_plain = isinstance(value, int | float | str | tuple | Tensor)
    return not key.startswith("_") and (is_plain or hasattr(value, "__code__"))


def _hashed(name: str, weight: Tensor) -> Any:
    require(not nn.parameter.is_lazy(weight), f"{name} has no values yet; load the weights")
    values = weight.detach().to_dense().contiguous().reshape(-1).view(torch.uint8)
    return [list(weight.shape), checksum(values.numpy().data)]

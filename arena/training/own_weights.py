"""The weights that a defense keeps on itself, and how those made in `build` join the client."""

import sys
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from arena.api.defense import Defense

_LIBRARIES = {"arena", "torch", *sys.stdlib_module_names}


class OwnWeights(nn.Module):
    """The client's last layer, which passes its input on and holds the defenses' weights.

    Whatever trains, averages, stores or hands out a client thereby does the same to them.
    """

    def __init__(self, held: Mapping[str, nn.Module | nn.Parameter]) -> None:
        super().__init__()
        for name, value in held.items():
            # This layer's own pass uses no weight, and Opacus would take that for a zero gradient.
            self.add_module(
                name, value if isinstance(value, nn.Module) else nn.ParameterList([value])
            )

    def forward(self, z: Tensor) -> Tensor:
        return z


def held_by(part: Defense) -> dict[str, Any]:
    """Return the objects on `self`, also those inside containers, by the names in its code."""
    opened = {id(part)}

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(f"{name}[{key!r}]", item)
        elif _is_plain_object(value) and id(value) not in opened:
            opened.add(id(value))
            for key, item in vars(value).items():
                yield from walk(f"{name}.{key}", item)
        else:
            yield name, value

    return dict(pair for name, value in vars(part).items() for pair in walk(name, value))


def _is_plain_object(value: Any) -> bool:
    """Tell whether this is a user's own holder of things, which torch does not look into."""
    if isinstance(value, Tensor | type) or hasattr(value, "state_dict"):
        return False
    is_hers = type(value).__module__.partition(".")[0] not in _LIBRARIES
    return hasattr(value, "__dict__") and (is_hers or isinstance(value, SimpleNamespace))


def weights_of(value: Any) -> list[Tensor]:
    """Return a module's parameters and buffers, or a tensor itself."""
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    return [value] if isinstance(value, Tensor) else []


def adopt(model: nn.Module, parts: Collection[Defense], earlier: Collection[Tensor]) -> None:
    """Give the client the parameters and modules on `self` whose weights are all new and loose.

    `earlier` holds the weights that existed before `build`.
    """
    taken, held = {*earlier, *weights_of(model)}, {}
    for number, part in enumerate(parts):
        for name, value in held_by(part).items():
            weights = weights_of(value) if isinstance(value, nn.Module | nn.Parameter) else []
            if weights and taken.isdisjoint(weights):
                held[f"{number}_{name.replace('.', '_')}"] = value
                taken.update(weights)
    if held:
        client = model.get_submodule("client")
        client.add_module(str(len(client._modules)), OwnWeights(held))

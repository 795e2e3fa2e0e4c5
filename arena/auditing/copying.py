"""A private copy of a user's model, however it was pruned, wrapped or compiled."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arena.errors import InputError, explain


class _Detaching(TorchFunctionMode):
    """Copies computed tensors too, such as the weights that pruning and weight_norm derive."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def private_copy(model: nn.Module) -> nn.Module:
    """What cannot be copied, such as a lock or an open file, is shared."""
    modules = {id(module): module for module in model.modules()}
    try:
        with _Detaching(), torch.no_grad():
            shared = {
                id(value): value
                for module in modules.values()
                for name, value in vars(module).items()
                if name not in vars(nn.Identity()) and not _can_be_copied(value, modules)
            }
            return copy.deepcopy(model, shared)
    except Exception as error:
        raise InputError(
            f"Cannot copy the model, to leave yours as it is: {explain(error)}"
        ) from error


def _can_be_copied(value: Any, modules: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(modules))
    except Exception:
        return False
    return True


def unwrapped(model: nn.Module) -> tuple[nn.Module, str]:
    """The model inside torch.compile and DataParallel, and the prefix that they give its layers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        name = "module"
    elif isinstance(getattr(model, "_orig_mod", None), nn.Module):
        name = "_orig_mod"
    else:
        return model, ""
    inner, prefix = unwrapped(getattr(model, name))
    return inner, f"{name}.{prefix}"
